"""Sketches of the frozen weights that a checkpoint relies on and does not hold."""

from collections.abc import Iterable, Mapping

import torch.distributed as dist

from pgkit.checkpoint.contents import Contents, is_main
from pgkit.layout import Layout
from pgkit.tensors.aliases import canonical_key
from pgkit.tensors.box import Box
from pgkit.tensors.optimizer import weight_name
from pgkit.tensors.sketch import Sketch, sketches

Parts = dict[tuple[str, Box], Sketch]


def sketch_left_out(contents: Contents, layout: Layout) -> Parts:
    """This rank's parts, by weight. One replica does the work."""
    parts = {}
    for shard in filter(is_main, contents.base):
        _, box, tensor = shard.unstacked()
        parts[canonical_key(weight_name(shard)).removesuffix("[]"), box] = tensor, box
    # Nothing says where these lie in the whole model, so each is named by the rank's place.
    at = layout.coords(dist.get_rank())
    place = f"tp {at.tp}/{layout.tp}, pp {at.pp}/{layout.pp}, ep {at.ep}/{layout.ep}"
    place += f", expt_tp {at.expt_tp}/{layout.expt_tp}"
    for chunk, name, parameter in contents.undeclared() if at.expt_dp == 0 else ():
        if not parameter.requires_grad and parameter.is_floating_point() and not parameter.is_meta:
            box = Box.whole(tuple(parameter.shape))
            named = f"{name} ({place}, chunk {chunk}/{len(contents.modules)})"
            parts[named, box] = parameter.detach(), box
    return sketches(parts)


def whole_sketches(members: Iterable[Parts]) -> dict[str, tuple[float, ...]]:
    distinct = {part: sketch for parts in members for part, sketch in parts.items()}
    whole: dict[str, Sketch] = {}
    for (name, _), part in distinct.items():
        whole[name] = whole[name].joined(part) if name in whole else part
    return {name: tuple(sketch) for name, sketch in whole.items()}


def differing(
    saved: Mapping[str, tuple[float, ...]], own: Mapping[str, tuple[float, ...]]
) -> list[str]:
    """The weights that both have, with other values."""
    shared = sorted(saved.keys() & own.keys())
    return [name for name in shared if not Sketch(*saved[name]).agrees_with(Sketch(*own[name]))]
