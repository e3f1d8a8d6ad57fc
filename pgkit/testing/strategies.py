"""Hypothesis strategies."""

import contextlib
import math
from collections.abc import Collection
from typing import TYPE_CHECKING

from pgkit.errors import ConfigError, LayoutError, MissingExtraError, did_you_mean
from pgkit.layout import Layout
from pgkit.layout.ranks import divisors, whole_number
from pgkit.layout.roles import DEFAULT_ORDER

if TYPE_CHECKING:
    from hypothesis.strategies import SearchStrategy

_FEATURES = (
    "tp",
    "pp",
    "cp",
    "ep",
    "expt_tp",
    "vpp",
    "order",
    "ranks",
    "optimizer_instances",
    "hcp",
)


def layouts(
    max_world_size: int = 8,
    *,
    world_size: int | None = None,
    vary: Collection[str] = ("tp", "pp", "cp", "ep", "expt_tp", "vpp", "order"),
    sizes: Collection[int] | None = None,
) -> "SearchStrategy[Layout]":
    """A hypothesis strategy for valid layouts. It shrinks towards one rank.

    ```python
    @given(layouts(max_world_size=4, vary=["tp", "pp"]))
    def test_my_layer(layout):
        run_ranks(check_my_layer, layout.world_size, layout)
    ```

    Args:
        max_world_size: The most ranks that a layout has.
        world_size: Exactly this many instead.
        vary: Which arguments of `Layout` to draw. `"ranks"` shuffles the ranks.
        sizes: The values that `tp`, `pp`, `cp`, `ep` and `expt_tp` may take beside 1, such as
            those that divide your model.
    """
    try:
        from hypothesis import strategies as st
    except ModuleNotFoundError as error:
        if error.name != "hypothesis":
            raise
        raise MissingExtraError("layouts() needs hypothesis: pip install hypothesis") from error
    for name in vary:
        if name not in _FEATURES:
            raise ConfigError(
                f"vary names {name!r}.{did_you_mean(name, _FEATURES)} Choose from {_FEATURES}."
            )
    most = whole_number("max_world_size", max_world_size)
    worlds = st.integers(1, most) if world_size is None else st.just(world_size)

    @st.composite
    def draw_layout(draw: st.DrawFn) -> Layout:
        def factor(name: str, of: int) -> int:
            allowed = [size for size in divisors(of) if size == 1 or sizes is None or size in sizes]
            return draw(st.sampled_from(allowed)) if name in vary else 1

        world = whole_number("world_size", draw(worlds))
        pp = factor("pp", world)
        tp = factor("tp", world // pp)
        cp = factor("cp", world // pp // tp)
        expt_tp = factor("expt_tp", world // pp) if "expt_tp" in vary else tp
        ep = factor("ep", world // pp // expt_tp)
        vpp = draw(st.sampled_from([None, 2])) if "vpp" in vary and pp > 1 else None
        ranks = draw(st.permutations(range(world))) if "ranks" in vary else None
        axes = DEFAULT_ORDER.split("-")
        axes = list(draw(st.permutations(axes))) if "order" in vary else axes

        cut = math.gcd(world // pp // tp, world // pp // expt_tp // ep)
        drawn = "optimizer_instances" in vary
        instances = draw(st.sampled_from(divisors(cut))) if drawn else 1
        inner = draw(st.sampled_from(divisors(cp))) if "hcp" in vary and cp > 1 else None

        def build(order: list[str]) -> Layout:
            return Layout(
                world, tp=tp, pp=pp, cp=cp, ep=ep, expt_tp=expt_tp, vpp=vpp,
                order="-".join(order), ranks=ranks, optimizer_instances=instances,
                hcp=(inner, cp // inner) if inner else None,
            )  # fmt: skip

        with contextlib.suppress(LayoutError):
            return build(axes)
        return build(sorted(axes, key=lambda axis: axis == "pp"))  # with pp last, any order fits

    return draw_layout()
