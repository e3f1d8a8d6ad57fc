import logging
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from megatron.core import parallel_state as mpu
from megatron.core.parallel_state import destroy_model_parallel, initialize_model_parallel
from torch.distributed import init_process_group

from pgkit import ConfigError, GroupError, Layout, LayoutError, ProcessGroupCollection, replace_mpu
from pgkit.testing import run_ranks
from pgkit.upstream.torch.internals import is_alive
from tests.collections.helpers import members, resources
from tests.models import MOE, build, train
from tests.upstream.test_cpu import namespaces

pytestmark = pytest.mark.newest


@pytest.mark.patches
@pytest.mark.ranks(2)
def test_names_that_were_imported_before_make_and_close_a_collection():
    with replace_mpu():
        initialize_model_parallel(2)
        groups = ProcessGroupCollection.from_mpu()
        tp = mpu.get_tensor_model_parallel_group()
        assert (groups.layout, groups.tp) == (Layout(tp=2), tp)
        assert tp.group_name.startswith("pgkit.")
        assert members(mpu.get_data_parallel_group_gloo(True)) == (dist.get_rank(),)
        with pytest.raises(AssertionError, match="already initialized"):
            initialize_model_parallel(2)
        destroy_model_parallel()
        assert (mpu.is_initialized(), is_alive(tp)) == (False, False)
        destroy_model_parallel()
        initialize_model_parallel(pipeline_model_parallel_size=2)
        pp = mpu.get_pipeline_model_parallel_group()
    assert (mpu.is_initialized(), is_alive(pp)) == (False, False)
    initialize_model_parallel(2)
    assert not mpu.get_tensor_model_parallel_group().group_name.startswith("pgkit.")


@pytest.mark.ranks(2)
def test_nothing_stays_behind_even_after_an_error():
    def once():
        with replace_mpu(), replace_mpu():
            initialize_model_parallel(2)
            destroy_model_parallel()

    once()
    names, held = namespaces(), resources()
    once()
    assert resources() == held
    with pytest.raises(KeyError), replace_mpu():  # noqa: PT012
        initialize_model_parallel(2)
        raise KeyError
    after = namespaces()
    assert [key for key in names if after[key] is not names[key] and after[key] != {}] == []


@pytest.mark.ranks(2)
def test_errors_are_of_the_kinds_that_megatron_raises_and_leave_nothing_made(tmp_path):
    with replace_mpu():
        for kind in (RuntimeError, AssertionError, LayoutError):
            with pytest.raises(kind, match=r"world_size=2 is not a multiple of tp\*cp\*pp"):
                initialize_model_parallel(4)
        with pytest.raises(ConfigError, match="sharp_enabled_group='dp'"):
            initialize_model_parallel(sharp_enabled_group="dp")
        with pytest.raises(ConfigError, match=r"absent\.yaml"):
            initialize_model_parallel(nccl_communicator_config_path=str(tmp_path / "absent.yaml"))
        initialize_model_parallel(use_sharp=True, high_priority_stream_groups=["dp", "ep_dp"])
        assert mpu.get_data_parallel_group() is not mpu.get_data_parallel_group(True)
        other = ProcessGroupCollection.create(Layout(2))
        with other, other.activate(), pytest.raises(GroupError, match="inside another"):
            destroy_model_parallel()


@pytest.mark.ranks(1)
def test_what_a_setter_sets_lasts_until_destroy_as_in_megatron():
    with replace_mpu():
        mpu.set_tensor_model_parallel_world_size(8)
        initialize_model_parallel()
        assert mpu.get_tensor_model_parallel_world_size() == 8
        destroy_model_parallel()
        initialize_model_parallel()
        assert mpu.get_tensor_model_parallel_world_size() == 1


@pytest.mark.ranks(2)
def test_pgkits_own_functions_find_the_collection():
    with ProcessGroupCollection.create(Layout(ranks=[dist.get_rank()])) as alone:
        expected = train(*build(alone, **MOE), alone, range(2))
    with replace_mpu():
        initialize_model_parallel(expert_model_parallel_size=2)
        groups = ProcessGroupCollection.from_mpu()
        got = train(*build(groups, **MOE), groups, range(2))
    torch.testing.assert_close(got, expected, rtol=1e-5, atol=0)


def program_for_gpus():
    said = []
    logging.getLogger("pgkit").addFilter(said.append)
    for _ in range(2):
        with replace_mpu():
            assert (torch.cuda.is_available(), torch.cuda.device_count()) == (True, 2)
    with replace_mpu():
        torch.cuda.set_device(gpu := torch.device("cuda", 1))
        init_process_group("nccl", device_id=gpu)
        dist.barrier(device_ids=[1])
        dist.all_reduce(total := torch.cuda.FloatTensor([1]), group=dist.new_group(backend="nccl"))
        with torch.device("cuda"), torch.autocast("cuda", torch.bfloat16):
            layer = torch.nn.Linear(2, 2).to(gpu)
            output = layer(torch.ones(2))
        assert output.dtype == torch.bfloat16
        output.sum().backward()
        torch.optim.AdamW(layer.parameters()).step()  # torch itself must see no GPU
        assert isinstance(torch.Generator(device="cuda"), torch.Generator)
        assert dist.init_device_mesh("cuda", (2,)).device_type == "cpu"
        ProcessGroupCollection.create(Layout(2), backend="nccl").close()
        with pytest.raises(ConfigError, match=r"CUDA graphs.* need a GPU"):
            torch.cuda.CUDAGraph()
    assert not torch.cuda.is_available()
    return total.item(), dist.get_backend(), len(said)


def test_with_no_gpu_nccl_is_gloo_and_one_rank_says_so_once():
    assert run_ranks(program_for_gpus, 2, backend=None) == [(2, "gloo", 1), (2, "gloo", 0)]


@pytest.mark.ranks(1)
def test_common_ways_to_and_from_a_gpu_do_what_they_do_there(tmp_path):
    with replace_mpu():
        layer = torch.nn.Linear(2, 2).to(torch.cuda.current_device())
        torch.save(layer.state_dict(), tmp_path / "saved")
        before = [layer.weight.detach().cpu(), layer.weight.detach().to("cpu")]
        before.append(torch.load(tmp_path / "saved", map_location="cuda")["weight"])
        wrapped = torch.nn.parallel.DistributedDataParallel(layer, device_ids=[0], output_device=0)
        with torch.autocast("cuda"):
            output = wrapped(torch.ones(2).long().type("torch.cuda.FloatTensor"))
        output.sum().backward()
        torch.optim.SGD(layer.parameters(), lr=1).step()
    assert output.dtype == torch.float16
    torch.testing.assert_close(before, [layer.weight + 1] * 3)


@pytest.mark.ranks(2)
def test_one_virtual_stage_is_reported_as_megatron_does():
    def reported():
        initialize_model_parallel(1, 2, 1)
        size = mpu.get_virtual_pipeline_model_parallel_world_size()
        rank = mpu.get_virtual_pipeline_model_parallel_rank()
        destroy_model_parallel()
        return size, rank

    with replace_mpu():
        found = reported()
    assert found == reported() == (1, 0)


@pytest.mark.slow
def test_pytests_flag_holds_in_conftest_in_tests_and_in_their_ranks(pytester):
    pytester.makeconftest("import torch; assert torch.cuda.is_available()")
    pytester.makepyfile("""
        import pytest, torch
        from megatron.core.parallel_state import initialize_model_parallel
        import pgkit

        def test_here():
            assert torch.ones(1).cuda().item() == 1

        @pytest.mark.ranks(2)
        def test_on_ranks():
            initialize_model_parallel(2)
            assert pgkit.resolve_group("tp").group_name.startswith("pgkit.")
    """)
    pytester.runpytest_subprocess("--replace-mpu").assert_outcomes(passed=2)


@pytest.mark.patches
@pytest.mark.ranks(1)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_offloading_optimizer_steps_what_it_keeps_on_either_side(dtype):
    from megatron.core.optimizer.cpu_offloading import HybridDeviceOptimizer

    with replace_mpu():
        weights = [torch.ones(4, dtype=dtype, device="cuda", requires_grad=True) for _ in range(2)]
        kinds = {"cpu_optimizer_cls": torch.optim.Adam, "gpu_optimizer_cls": torch.optim.Adam}
        optimizer = HybridDeviceOptimizer(weights, 0.5, param_update_in_fp32=True, lr=0.5, **kinds)
        sum(weights).sum().backward()
        optimizer.step()
        assert [optimizer.state[w]["exp_avg"].is_cuda for w in weights] == [False, True]
        torch.testing.assert_close(weights, [torch.full_like(w, 0.5) for w in weights])


@pytest.mark.ranks(2)
def test_a_gather_takes_any_shape_of_the_right_size_as_on_nccl():
    with replace_mpu():
        dist.all_gather_into_tensor(
            whole := torch.empty(8), torch.full((2, 2), dist.get_rank() / 1)
        )
        dist.reduce_scatter_tensor(own := torch.empty(2, 2), whole)
    assert (whole.tolist(), own.sum()) == ([0] * 4 + [1] * 4, 8 * dist.get_rank())


def test_a_layer_of_transformer_engine_is_named_as_missing():
    from megatron.core.extensions.transformer_engine import TELinear
    from megatron.core.transformer.spec_utils import ModuleSpec, build_module

    if TELinear is None or isinstance(TELinear, type):
        pytest.skip("Megatron has no mock for it")
    with replace_mpu(), pytest.raises(ConfigError, match="TELinear needs Transformer Engine"):
        build_module(ModuleSpec(TELinear))


@pytest.mark.ranks(1)
def test_a_choice_of_gpus_that_comes_too_late_is_refused():
    with mock.patch("torch.cuda.is_available", return_value=True), replace_mpu():
        os.environ["CUDA_VISIBLE_DEVICES"] = "5"
        with pytest.raises(ConfigError, match="CUDA_VISIBLE_DEVICES to '5'"):
            initialize_model_parallel()


@pytest.mark.ranks(2)
def test_megatrons_timeout_backend_and_gloo_twins_are_honoured():
    def timeout_of(group):
        return group._get_backend(torch.device("cpu")).options._timeout.total_seconds()

    with replace_mpu():
        with pytest.raises(ConfigError, match="no_such_backend"):
            initialize_model_parallel(pipeline_model_parallel_comm_backend="no_such_backend")
        initialize_model_parallel(distributed_timeout_minutes=3)
        twins = mpu.get_data_parallel_group_gloo(), mpu.get_expert_data_parallel_group_gloo()
        assert [(members(twin), timeout_of(twin)) for twin in twins] == [((0, 1), 180)] * 2
