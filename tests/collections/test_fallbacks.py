import threading

import pytest
import torch.distributed as dist
from megatron.core import parallel_state as mpu
from megatron.core import utils as megatron_utils
from megatron.core.parallel_state import get_tensor_model_parallel_world_size

from pgkit import (
    GlobalReadError,
    GroupError,
    Layout,
    LayoutError,
    MissingGroupError,
    ProcessGroupCollection,
    audit_globals,
    get_pg_rank,
    get_pg_size,
    resolve_group,
)
from pgkit.training import get_optimizer
from pgkit.upstream.megatron import parallel_state
from tests.collections.helpers import init_mpu
from tests.models import build

pytestmark = pytest.mark.newest
create = ProcessGroupCollection.create


@pytest.mark.ranks(2)
def test_a_group_is_found_in_one_order():
    with pytest.raises(MissingGroupError, match=r"No expt_tp group.*groups=.*activate.*mpu"):
        resolve_group("expt_tp")
    with pytest.raises(LayoutError, match="Did you mean 'dp_cp'"):
        resolve_group("dpcp")
    init_mpu(Layout(tp=2))
    of_mpu = mpu.get_tensor_model_parallel_group()
    given, active = create(Layout(tp=2)), create(Layout(tp=2))
    assert resolve_group("tp") is of_mpu
    with active.activate():
        assert resolve_group("tp") is active.tp
        assert resolve_group("tp", groups=given) is given.tp
        assert resolve_group("tp", dist.group.WORLD, groups=given) is dist.group.WORLD
        assert resolve_group("tp", groups=ProcessGroupCollection(pp=given.pp)) is active.tp
    with ProcessGroupCollection(pp=given.pp).activate():
        assert resolve_group("tp") is of_mpu
    given.close()
    with pytest.raises(GroupError, match="closed"):
        resolve_group("tp", groups=given)


@pytest.mark.ranks(4)
def test_a_middle_stage_has_no_embedding_group_and_borrows_none():
    init_mpu(Layout(4))
    with create(Layout(pp=4)) as groups:
        assert (resolve_group("embd", groups=groups) is None) == (dist.get_rank() in (1, 2))
        with groups.activate():
            assert mpu.get_embedding_group(check_initialized=False) is groups.embd


@pytest.mark.ranks(2)
def test_a_models_own_groups_come_first_and_contradictions_are_refused():
    own, other = create(Layout(tp=2)), create(Layout(2))
    model, _ = build(own)
    with other.activate():
        assert get_optimizer(model, {"lr": 1}).chained_optimizers[0].tp_group is own.tp
    with pytest.raises(GroupError, match=r"tp group given has ranks \(\d,\).*built on \(0, 1\)"):
        get_optimizer(model, {"lr": 1}, groups=other)


def size_and_rank_match_megatrons(group):
    assert get_pg_size(group) == megatron_utils.get_pg_size(group)
    assert get_pg_rank(group) == megatron_utils.get_pg_rank(group)
    return get_pg_size(group), get_pg_rank(group)


@pytest.mark.ranks(2)
def test_size_and_rank():
    world, rank = dist.group.WORLD, dist.get_rank()
    assert size_and_rank_match_megatrons(world) == (2, rank)
    assert size_and_rank_match_megatrons(None) == (1, 0)
    dist.barrier()
    dist.destroy_process_group()
    assert size_and_rank_match_megatrons(world) == (1, 0)


@pytest.mark.ranks(2)
def test_blocks_nest_hold_on_every_thread_and_restore_after_an_exception():
    init_mpu(Layout(cp=2))
    before = parallel_state.snapshot()
    tensor, pipeline = create(Layout(tp=2)), create(Layout(pp=2, vpp=2))

    def sizes():
        seen = []
        getters = (
            get_tensor_model_parallel_world_size,
            mpu.get_virtual_pipeline_model_parallel_world_size,
            mpu.get_context_parallel_world_size,
        )
        thread = threading.Thread(target=lambda: seen.extend(get() for get in getters))
        thread.start()
        thread.join()
        return seen

    def fail_inside():
        with pipeline.activate():
            assert sizes() == [1, 2, 1]
            with tensor.activate():
                assert sizes() == [2, None, 1]
                raise KeyError

    with tensor.activate() as active:
        assert active is tensor is ProcessGroupCollection.from_mpu()
        with pytest.raises(KeyError):
            fail_inside()
        assert sizes() == [2, None, 1]
    assert sizes() == [1, None, 2]
    assert parallel_state.snapshot() == before


@pytest.mark.ranks(1)
def test_audit_records_each_read_with_its_caller():
    init_mpu(Layout())
    code = get_tensor_model_parallel_world_size.__code__

    def old_code():
        assert get_tensor_model_parallel_world_size() == 1  # imported by name before the audit
        assert mpu.get_data_parallel_group(with_context_parallel=True).size() == 1
        resolve_group("tp")

    with audit_globals() as outer, audit_globals() as reads:
        old_code()
        resolve_group("tp", dist.group.WORLD)
    old_code()
    assert reads == outer
    assert [read.name for read in reads] == [
        "get_tensor_model_parallel_world_size",
        "get_data_parallel_group",
        "resolve_group('tp')",
    ]
    first_line = old_code.__code__.co_firstlineno
    assert [read.lineno - first_line for read in reads] == [1, 2, 3]
    assert {(read.filename, read.function[-8:]) for read in reads} == {(__file__, "old_code")}

    with pytest.raises(GlobalReadError, match="old_code"), audit_globals(strict=True):
        old_code()
    assert get_tensor_model_parallel_world_size.__code__ is code
