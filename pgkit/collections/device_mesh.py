"""Translate between a layout and torch's `DeviceMesh`."""

from collections.abc import Mapping, Sequence

import torch
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from pgkit.errors import LayoutError, did_you_mean
from pgkit.layout import Layout
from pgkit.layout.roles import DEFAULT_ORDER, DENSE_AXES, EXPERT_AXES


def layout_of(mesh: DeviceMesh, ep: int | None, expt_tp: int | None, vpp: int | None) -> Layout:
    names = mesh.mesh_dim_names
    if not names:
        raise LayoutError("The mesh has no mesh_dim_names. Name them from pp, dp, cp and tp.")
    grid = EXPERT_AXES if set(names) & (set(EXPERT_AXES) - {"pp"}) else DENSE_AXES
    for name in names:
        if name not in grid:
            raise LayoutError(
                f"The mesh dimension {name!r} is not one of {', '.join(grid)}."
                f"{did_you_mean(name, grid)} A mesh describes dense layers or experts, not both. "
                "Give a dense mesh its experts with ep= and expt_tp=."
            )
    size = dict(zip(names, mesh.shape, strict=True))
    order = with_usual_axes([name.removeprefix("expt_") for name in reversed(names)])
    return Layout(
        tp=size.get("tp", size.get("expt_tp", 1)),
        pp=size.get("pp", 1),
        cp=size.get("cp", 1),
        ep=size.get("ep", 1) if ep is None else ep,
        expt_tp=expt_tp,
        vpp=vpp,
        order="-".join(order),
        ranks=mesh.mesh.flatten().tolist(),
    )


def with_usual_axes(axes: Sequence[str]) -> list[str]:
    """A whole order, in which each axis that `axes` lacks goes where it usually is."""
    order, usual = list(axes), DEFAULT_ORDER.split("-")
    for index, axis in enumerate(usual):
        if axis not in order:
            order.insert(order.index(usual[index - 1]) + 1 if index else 0, axis)
    return order


def mesh_of(layout: Layout, groups: Mapping[str, ProcessGroup], device: torch.device) -> DeviceMesh:
    """A mesh over the axes that `groups` has, slowest first, on those very groups."""
    order = layout.order.split("-")
    names = tuple(sorted(groups, key=lambda axis: -order.index(axis.removeprefix("expt_"))))
    ranks = torch.tensor(list(layout.ranks)).reshape([getattr(layout, name) for name in names])
    return DeviceMesh.from_group(
        [groups[name] for name in names], device.type, ranks, mesh_dim_names=names
    )
