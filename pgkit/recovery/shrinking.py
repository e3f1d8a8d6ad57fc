"""The largest layout that fits on fewer ranks."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator

from pgkit.arguments import require_whole_weights
from pgkit.errors import LayoutError
from pgkit.layout import Layout
from pgkit.layout.ranks import divisors, placement
from pgkit.layout.roles import dynamic_cp_sizes

_Sizes = tuple[int, ...]


def largest_layout(
    layout: Layout, ranks: Iterable[int], fits: Callable[[Layout], bool] | None = None
) -> Layout:
    """The largest layout on some of `ranks` for a model that runs under `layout`.

    It has no more ranks than `layout`, and each of its sizes divides that of `layout`, so the
    model's heads, layers and experts still divide evenly. Tensor-parallel groups that are whole
    stay together. Its optimizer instances, and each level of `hcp`, divide those of `layout` too.

    ```python
    layout = Layout(world_size=4, tp=2)
    largest_layout(layout, [0, 2, 3])                  # tp=2 on ranks 2 and 3
    largest_layout(layout, [0, 2, 3], lambda _: True)  # tp=1 on all three
    ```

    Args:
        layout: The layout that the run began with.
        ranks: The global ranks that are left.
        fits: Whether the model can run under a candidate, for example in the memory of a rank.
            The result is the one with the most ranks that it accepts. Without it, replicas are
            dropped, and other sizes shrink only if not even one replica is left room.

    Raises:
        LayoutError: `fits` accepts no layout on these ranks.
    """
    require_whole_weights(layout.gtp_remat, layout.expt_gtp_remat)
    left = _by_preference(layout, placement(list(ranks)))[: layout.world_size]

    def merit(option: tuple[int, _Sizes]) -> tuple[int, ...]:
        count, (tp, pp, cp, ep, expt_tp) = option
        thinness = (tp * pp, expt_tp * ep * pp, cp, pp)  # the more parts, the less each rank holds
        return (count, *thinness) if fits else (*thinness, count)

    options = sorted(_options(layout, len(left)), key=merit, reverse=True)
    for count, (tp, pp, cp, ep, expt_tp) in options:
        try:
            sizes = Layout(
                tp=tp,
                pp=pp,
                cp=cp,
                ep=ep,
                expt_tp=expt_tp,
                vpp=layout.vpp if pp > 1 else None,
                order=layout.order,
                ranks=left[:count],
            )
        except LayoutError:  # not every order suits every size
            continue
        candidate = _with_features(sizes, layout)
        if fits is None or fits(candidate):
            return candidate
    raise LayoutError(
        f"fits= accepts no layout of at most {len(left)} ranks whose sizes divide those of "
        f"{layout!r}. Add ranks, or accept smaller sizes."
    )


def _with_features(smaller: Layout, layout: Layout) -> Layout:
    """`smaller`, with as much of each of `layout`'s features as its sizes allow."""
    replicas, left, levels = smaller.dp * smaller.cp, smaller.cp, []
    for size in layout.hcp or ():
        levels.append(math.gcd(size, left))
        left //= levels[-1]
    features = {
        "optimizer_instances": math.gcd(layout.optimizer_instances, replicas, smaller.expt_dp),
        "hcp": levels,
        "dynamic_cp": layout.dynamic_cp,
        "min_dynamic_cp": max(n for n in dynamic_cp_sizes(replicas) if n <= layout.min_dynamic_cp),
    }
    for name in ("embd_stages", "pos_embd_stages"):
        if (stages := getattr(layout, name)) is not None:
            features[name] = [stage * smaller.pp // layout.pp for stage in stages]
    return Layout.from_dict(smaller.to_dict() | features)


def _by_preference(layout: Layout, ranks: Iterable[int]) -> list[int]:
    """Whole tensor-parallel groups, which tend to share a node; other members; then spares."""
    left = set(ranks)
    whole = {rank for group in layout.groups("tp") if left.issuperset(group) for rank in group}
    members = sorted((rank for rank in layout.ranks if rank in left), key=lambda r: r not in whole)
    return members + sorted(left.difference(members))


def _options(layout: Layout, most: int) -> Iterator[tuple[int, _Sizes]]:
    """Each set of smaller sizes, with each number of ranks that it divides."""
    original = (layout.tp, layout.pp, layout.cp, layout.ep, layout.expt_tp)
    for sizes in itertools.product(*map(divisors, original)):
        tp, pp, cp, ep, expt_tp = sizes
        if expt_tp == tp or layout.expt_tp != layout.tp:
            replica = math.lcm(tp * cp, expt_tp * ep) * pp
            yield from ((count, sizes) for count in range(replica, most + 1, replica))
