import copy

import pytest
import torch.distributed as dist
from hypothesis import assume, given, settings
from megatron.core import parallel_state as mpu
from megatron.core.process_groups_config import ProcessGroupCollection as NativeCollection
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from pgkit import GroupError, Layout, LayoutError, MissingGroupError, ProcessGroupCollection
from pgkit.collections.collection import members_of
from pgkit.layout.roles import ROLES
from pgkit.testing import layouts, run_ranks
from pgkit.upstream.megatron import parallel_state
from tests.collections.helpers import init_mpu, members

pytestmark = pytest.mark.newest


def as_ranks(value):
    return dist.get_process_group_ranks(value) if isinstance(value, dist.ProcessGroup) else value


def compare_with_mpu(layout):
    with ProcessGroupCollection.create(layout) as groups:
        own_fields = {role: as_ranks(group) for role, group in vars(groups).items()}
        with groups.activate():
            own_globals = {k: as_ranks(v) for k, v in parallel_state.snapshot().items()}
    init_mpu(layout)
    for role, group in vars(NativeCollection.use_mpu_process_groups()).items():
        assert role.endswith("_gloo") or own_fields[role] == as_ranks(group), role
    for name, value in parallel_state.snapshot().items():
        if name not in ("_GLOBAL_MEMORY_BUFFER", "_WEIGHT_REPLICA_RANK_SETS"):
            assert own_globals[name] == as_ranks(value), name
    found = ProcessGroupCollection.from_mpu().layout
    assert all(set(found.groups(role)) == set(layout.groups(role)) for role in ROLES)
    assert found.vpp == layout.vpp


@settings(max_examples=10)
@given(layouts(8))
def test_groups_and_globals_equal_those_of_initialize_model_parallel(layout):
    assume(layout.pp == 1 or layout.order.endswith("pp") or layout.dp == layout.expt_dp)
    run_ranks(compare_with_mpu, layout.world_size, layout)


@pytest.mark.ranks(4)
def test_from_mpu_borrows_for_as_long_as_mpu_lives():
    with pytest.raises(MissingGroupError, match="initialize_model_parallel"):
        ProcessGroupCollection.from_mpu()
    mpu.initialize_model_parallel(
        context_parallel_size=4,
        hierarchical_context_parallel_sizes=[2, 2],
        num_distributed_optimizer_instances=2,
    )
    with ProcessGroupCollection.from_mpu() as groups:
        assert groups is ProcessGroupCollection.from_mpu()
        assert groups.cp is mpu.get_context_parallel_group()
        assert [len(groups.hcp), groups.intra_dp_cp.size()] == [2, 2]
        assert groups.layout == Layout(cp=4, hcp=[2, 2], optimizer_instances=2)
        assert members(members_of(groups).group()) == (0, 1, 2, 3)
    assert members(mpu.get_context_parallel_group()) == (0, 1, 2, 3)
    assert ProcessGroupCollection.from_mpu().cp.size() == 4
    mpu.destroy_model_parallel()
    init_mpu(Layout(4, tp=2))
    assert ProcessGroupCollection.from_mpu().layout == Layout(4, tp=2)


@pytest.mark.ranks(4)
def test_borrowed_groups_are_checked_and_never_destroyed():
    tp, _ = dist.new_subgroups_by_enumeration([[0, 1], [2, 3]])
    dp, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    alone, _ = dist.new_subgroups(1)
    with ProcessGroupCollection(tp=tp, dp_cp=dp, pp=alone, embd=-100) as groups:
        assert (groups.tp, groups.embd, groups.layout) == (tp, None, Layout(4, tp=2))
        assert not hasattr(groups, "ep")
        with pytest.raises(MissingGroupError, match="no ep group"):
            _ = groups.ep
    assert len(members(tp)) == 2

    gone, _ = dist.new_subgroups(2)
    dist.barrier()  # or a rank may close its sockets while its peer is still connecting
    dist.destroy_process_group(gone)
    for message, given_groups in [
        ("only this rank in common", {"tp": tp, "pp": tp}),
        ("must lie inside mp", {"tp": tp, "mp": dp}),
        (r"tp\*pp is 2", {"tp": tp, "pp": alone, "mp": dist.group.WORLD}),
        ("embd=.* must lie inside pp", {"pp": tp, "embd": dp}),
        ("not a member", {"tp": -100}),
        ("not a process group", {"tp": [0, 1]}),
        ("destroyed", {"tp": gone}),
        ("Change the group or the layout", {"tp": dp, "layout": Layout(4, tp=2)}),
    ]:
        with pytest.raises(GroupError, match=message):
            ProcessGroupCollection(**given_groups)
    with pytest.raises(LayoutError, match="Did you mean 'expt_tp'"):
        ProcessGroupCollection(expert_tp=tp)


@pytest.mark.ranks(4)
def test_from_megatron():
    layout = Layout(tp=2, pp=2, ranks=[2, 0, 3, 1])
    with ProcessGroupCollection.create(layout) as groups:
        with ProcessGroupCollection.from_megatron(copy.copy(groups)) as borrowed:
            assert (borrowed.tp, borrowed.layout) == (groups.tp, layout)
        assert len(members(groups.tp)) == 2


@pytest.mark.ranks(4)
def test_device_mesh_both_ways():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    with ProcessGroupCollection.from_device_mesh(mesh, ep=2) as groups:
        assert groups.layout == Layout(4, tp=2, ep=2)
        assert groups.tp is mesh.get_group("tp")
        assert members(groups.tp_ep) == (0, 1, 2, 3)
        dense, expert = groups.to_device_mesh(), groups.to_device_mesh(expert=True)
        assert dense.mesh_dim_names == ("pp", "dp", "cp", "tp")
        assert dense["dp", "tp"].mesh.tolist() == [[0, 1], [2, 3]]
        assert (dense.get_group("dp"), expert.get_group("ep")) == (groups.dp, groups.ep)
        with ProcessGroupCollection.from_device_mesh(expert) as again:
            assert again.layout == groups.layout
    assert len(members(mesh.get_group("tp"))) == 2

    turned = DeviceMesh("cpu", [[0, 2], [1, 3]], mesh_dim_names=("pp", "tp"))
    with ProcessGroupCollection.from_device_mesh(turned) as groups:
        assert groups.layout.groups("tp") == ((0, 2), (1, 3))
        assert members(groups.mp) == (0, 2, 1, 3)
    with pytest.raises(LayoutError, match="'data'"):
        ProcessGroupCollection.from_device_mesh(
            DeviceMesh("cpu", range(4), mesh_dim_names=["data"])
        )
