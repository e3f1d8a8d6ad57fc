"""Four ways to create the same roles' groups for a layout."""

import torch.distributed as dist
from megatron.core import parallel_state as mpu
from megatron.core.hyper_comm_grid import HyperCommGrid
from torch.distributed.device_mesh import init_device_mesh

from pgkit import Layout, ProcessGroupCollection
from pgkit.layout.drawing.nodes import distinct_roles
from pgkit.layout.roles import DENSE_AXES, EXPERT_AXES, ROLES
from pgkit.upstream.megatron import parallel_state

DISTINCT_ROLES = distinct_roles(Layout())
_EMBEDDINGS = ("embd", "pos_embd")
_AXES = {role: ROLES[role].axes for role in DISTINCT_ROLES if role not in _EMBEDDINGS}


def with_pgkit(layout: Layout) -> dict:
    groups = ProcessGroupCollection.create(layout)
    return {role: getattr(groups, role) for role in DISTINCT_ROLES}


def with_mpu(layout: Layout) -> dict:
    mpu.initialize_model_parallel(
        layout.tp,
        layout.pp,
        context_parallel_size=layout.cp,
        expert_model_parallel_size=layout.ep,
        create_gloo_process_groups=False,  # nobody else makes these twins
    )
    return parallel_state.roles_in(parallel_state.snapshot())


def with_grid(layout: Layout) -> dict:
    dense, expert = (
        HyperCommGrid([getattr(layout, axis) for axis in axes], list(axes))
        for axes in (DENSE_AXES, EXPERT_AXES)
    )
    groups = {
        role: (dense if _is_dense(axes) else expert).create_pg(list(axes))
        for role, axes in _AXES.items()
    }
    return groups | _embedding_groups(dense.get_rank_enum("pp"))


def with_mesh(layout: Layout) -> dict:
    def mesh_over(axes, **options):
        names = axes[::-1]
        sizes = tuple(getattr(layout, name) for name in names)
        return init_device_mesh("cpu", sizes, mesh_dim_names=names, **options)

    dense = mesh_over(DENSE_AXES)
    expert = mesh_over(EXPERT_AXES, backend_override={"pp": "fake"})  # the dense mesh has pp
    groups = {}
    for role, axes in _AXES.items():
        part = (dense if _is_dense(axes) else expert)[axes[::-1]]
        groups[role] = (part._flatten(role) if len(axes) > 1 else part).get_group()
    return groups | _embedding_groups(dense.mesh.flatten(1).T.tolist())


def _is_dense(axes) -> bool:
    return set(axes) <= set(DENSE_AXES)


def _embedding_groups(pipelines: list[list[int]]) -> dict:
    """Neither a grid nor a mesh can say "the first and last stage", so torch makes these."""
    ends, firsts = [[p[0], p[-1]] for p in pipelines], [p[:1] for p in pipelines]
    made = (dist.new_subgroups_by_enumeration(ranks)[0] for ranks in (ends, firsts))
    return dict(zip(_EMBEDDINGS, made, strict=True))


PEERS = {"initialize_model_parallel": with_mpu, "HyperCommGrid": with_grid, "DeviceMesh": with_mesh}
CREATORS = {"pgkit": with_pgkit, **PEERS}


def check_same_groups(groups: dict, layout: Layout) -> None:
    """A comparison is fair only if everyone made the same groups."""
    for role in DISTINCT_ROLES:
        if expected := layout.group_of(role, dist.get_rank()):
            assert tuple(dist.get_process_group_ranks(groups[role])) == expected, role
