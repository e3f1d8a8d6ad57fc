"""Stock `initialize_model_parallel` is the oracle, on one rank of torch's fake backend."""

import contextlib
import math
from unittest import mock

import pytest
import torch.distributed as dist
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from megatron.core import parallel_state as mpu
from torch.testing._internal.distributed.fake_pg import FakeStore

from pgkit import GroupError, Layout, LayoutError, ProcessGroupCollection, replace_mpu
from pgkit.collections.mpu_arguments import KNOWN_ARGUMENTS
from pgkit.emulation import cpu
from pgkit.layout.ranks import divisors
from pgkit.layout.roles import dynamic_cp_sizes
from pgkit.runner.explicit_forms import UNKNOWN, explicit_form
from pgkit.testing import layouts, run_ranks
from pgkit.upstream.megatron import parallel_state
from pgkit.upstream.megatron.versions import MEGATRON

pytestmark = pytest.mark.patches
PARAMETERS = parallel_state.initialize_signature().parameters


def test_every_argument_of_this_megatron_has_a_pgkit_form():
    assert PARAMETERS.keys() <= set(KNOWN_ARGUMENTS), "Megatron has gained an argument"


def test_every_getter_of_this_megatron_has_an_explicit_form():
    getters = [name for name in vars(mpu) if name.startswith(parallel_state._GETTER_PREFIXES)]
    getters.remove("get_nccl_options")
    assert [name for name in getters if explicit_form(name) == UNKNOWN] == []


@st.composite
def calls(draw):
    """A world's size, and arguments for this Megatron's `initialize_model_parallel`."""

    def factor(number):
        return draw(st.sampled_from(divisors(number)[::-1]))

    def stages():
        chosen = draw(st.none() | st.sets(st.integers(0, layout.pp - 1), min_size=1))
        return chosen and (lambda ranks: [ranks[stage] for stage in sorted(chosen)])

    vary = ("tp", "pp", "cp", "ep", "expt_tp", "vpp", "order", "optimizer_instances", "hcp")
    layout = draw(
        layouts(world_size=draw(st.sampled_from([8, 12, 16, 24, 32])), vary=vary, sizes=[2, 3, 4])
    )
    assume(layout.order.endswith("pp") or layout.pp == 1 or layout.dp == layout.expt_dp)
    replicas, offset = layout.dp * layout.cp, draw(st.sampled_from([0, 3]))
    arguments = {
        "tensor_model_parallel_size": layout.tp,
        "pipeline_model_parallel_size": layout.pp,
        "virtual_pipeline_model_parallel_size": layout.vpp,
        "context_parallel_size": layout.cp,
        "expert_model_parallel_size": layout.ep,
        "expert_tensor_parallel_size": layout.expt_tp,
        "order": layout.order,
        "hierarchical_context_parallel_sizes": layout.hcp and list(layout.hcp),
        "get_embedding_ranks": stages(),
        "get_position_embedding_ranks": stages(),
        "create_gloo_process_groups": False,
        "create_all_gather_group": draw(st.booleans()),
        "rank_offset": offset,
        "local_world_size": layout.world_size,
    }
    if "gtp_remat_size" in PARAMETERS and layout.order.endswith("pp") and draw(st.booleans()):
        shards = factor(layout.cp) if "gtp_remat_num_sequence_shards" in PARAMETERS else 1
        arguments["gtp_remat_size"] = factor(layout.dp) * shards
        arguments["gtp_remat_num_sequence_shards"] = shards
        arguments["expert_gtp_remat_size"] = factor(layout.expt_dp)
    else:
        arguments["num_distributed_optimizer_instances"] = layout.optimizer_instances
        arguments["expert_num_distributed_optimizer_instances"] = factor(layout.expt_dp)
        if "dynamic_context_parallel" in PARAMETERS and draw(st.booleans()):
            least = draw(st.sampled_from(dynamic_cp_sizes(replicas)))
            arguments |= {"dynamic_context_parallel": True}
            arguments |= {"min_dynamic_context_parallel_size": least}
        elif "dynamic_context_parallel" not in PARAMETERS:
            arguments["hybrid_context_parallel"] = replicas > 1 and math.log2(replicas).is_integer()
    arguments = {name: value for name, value in arguments.items() if name in PARAMETERS}
    first = arguments.get("rank_offset", 0)
    return first + layout.world_size, first + draw(st.integers(0, layout.world_size - 1)), arguments


def plain(value):
    if isinstance(value, dist.ProcessGroup):
        return dist.get_process_group_ranks(value)
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items()}
    return list(map(plain, value)) if isinstance(value, list) else value


def globals_after(world_size, rank, arguments, context):
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=world_size)
    try:
        with context:
            mpu.initialize_model_parallel(**arguments)
            state = parallel_state.without_notes(parallel_state.snapshot())
            found = {name: plain(value) for name, value in state.items()}
            with contextlib.suppress(*[GroupError] * (MEGATRON == (0, 19))):
                return found, ProcessGroupCollection.from_mpu().layout
            return found, None
    finally:
        mpu.destroy_model_parallel()
        vars(mpu).update(UNSET)  # Megatron leaves some behind
        for value in UNSET.values():
            if isinstance(value, dict):
                value.clear()
        dist.destroy_process_group()


UNSET = parallel_state.snapshot()


@contextlib.contextmanager
def stock():
    was_on = cpu.switch(True)  # it synchronises the GPU for dynamic groups
    yield
    cpu.switch(was_on)


def placed_otherwise(call, stock_globals):
    """Whether stock's groups change if it puts `gtp_remat` after `cp`, as later releases do."""
    inject = mpu._inject_gtp_remat_axis

    def later(order, after):
        return inject(order, "cp" if after == "tp" else after)

    with mock.patch.object(mpu, "_inject_gtp_remat_axis", later):
        return globals_after(*call, stock())[0] != stock_globals


def compare_drawn_calls():
    @settings(max_examples=150, derandomize=True, deadline=None, database=None)
    @given(calls())
    def compare(call):
        expected, borrowed = globals_after(*call, stock())
        if MEGATRON == (0, 19) and placed_otherwise(call, expected):
            with pytest.raises(LayoutError, match=r"gtp_remat_size=.*0\.20 or later"):
                globals_after(*call, replace_mpu())
            return
        got, created = globals_after(*call, replace_mpu())
        for name in ("_HYBRID_DP_CP_GROUPS", "_DYNAMIC_DP_CP_GROUPS"):
            # Older releases hold no group of one rank, and find the whole one elsewhere.
            for size in got.get(name, {}).keys() - expected.get(name, {}).keys():
                assert size in (1, created.dp * created.cp)
                del got[name][size]
        assert got == expected
        for role in ("intra_dp_cp", "inter_dist_opt", "mp", "hcp[0]"):
            assert set(borrowed.groups(role)) == set(created.groups(role)), role

    compare()


@pytest.mark.slow
@pytest.mark.warm("engine")
def test_every_global_has_the_ranks_that_stock_megatron_gives_it():
    run_ranks(compare_drawn_calls, 1, backend=None)


def test_a_layout_of_the_first_release_is_written_as_it_was():
    sizes = {"world_size": 8, "tp": 2, "pp": 2, "cp": 1, "ep": 1, "expt_tp": 2, "vpp": None}
    written = {"version": 1, **sizes, "order": "tp-cp-ep-dp-pp", "ranks": None}
    assert list(Layout(8, tp=2, pp=2, embd_stages=[0, -1]).to_dict().items()) == [*written.items()]
    assert Layout(8, optimizer_instances=2).to_dict()["version"] == 2
