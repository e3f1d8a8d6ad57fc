import logging
import os
import pickle
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from megatron.core import parallel_state as mpu
from megatron.core import utils
from megatron.core.parallel_state import destroy_model_parallel, initialize_model_parallel
from torch.distributed import init_process_group

from pgkit import ConfigError, GroupError, Layout, LayoutError, ProcessGroupCollection, replace_mpu
from pgkit.testing import run_ranks
from pgkit.upstream.torch.internals import is_alive
from tests.collections.helpers import members, resources
from tests.models import MOE, build, tiny_config, train
from tests.upstream.test_cpu import namespaces

pytestmark = [pytest.mark.newest, pytest.mark.warm("engine")]


@pytest.mark.patches
@pytest.mark.ranks(2)
@pytest.mark.warm(None)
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
@pytest.mark.warm(None)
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


@pytest.mark.ranks(1)
def test_a_move_to_the_gpu_copies_what_is_on_the_host_and_nothing_else():
    moves = [
        lambda tensor: tensor.cuda(),
        lambda tensor: tensor.to("cuda:0"),
        lambda tensor: tensor.to(device=torch.cuda.current_device()),
        lambda tensor: torch.as_tensor(tensor, device="cuda"),
    ]
    with replace_mpu():
        layer = torch.nn.BatchNorm1d(2).cuda()
        for move in moves:
            host = torch.ones(2, 2)
            moved = move(host).zero_()
            assert host.sum() == 4
            made = torch.ones(2, device="cuda")
            for there in (moved, moved[1], made, layer.weight, layer.weight.data, layer(moved)):
                assert move(there) is there
        assert layer.running_mean.cuda() is layer.running_mean
        assert torch.ones(1).to_sparse().cuda().is_sparse


@pytest.mark.ranks(1)
def test_moves_leave_weights_in_megatrons_buffers():
    with replace_mpu():
        initialize_model_parallel()
        groups = ProcessGroupCollection.from_mpu()
        model, optimizer = build(groups, **MOE)
        places = [weight.data_ptr() for weight in model[0].parameters()]
        model[0].cuda().to("cuda")
        train(model, optimizer, groups, [0])  # the router moves its weight in each pass
        assert [weight.data_ptr() for weight in model[0].parameters()] == places


def test_a_data_loader_leaves_the_gpus_draws_alone_and_seeds_each_epoch_anew():
    loader = torch.utils.data.DataLoader(range(2))
    with replace_mpu():
        before = torch.cuda.get_rng_state()
        assert iter(loader)._base_seed != iter(loader)._base_seed
        assert torch.equal(torch.cuda.get_rng_state(), before)


def test_megatron_may_ask_for_the_version_of_flash_attention():
    with replace_mpu():
        assert not utils.is_fa_min_version("2.7.3")


def counted_from(start: torch.Tensor) -> torch.Tensor:
    return start + torch.arange(3) + torch.zeros_like(start)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.ranks(1)
def test_torchscript_compiles_calls_of_factories():
    with replace_mpu():
        scripted = torch.jit.script(counted_from)
    assert "aten::arange" in str(scripted.graph)
    assert scripted(torch.ones(1)).tolist() == [1, 2, 3]


@pytest.mark.patches
@pytest.mark.ranks(2)
def test_a_program_with_its_own_groups_gets_the_corrections_and_the_kernels():
    from megatron.core.tensor_parallel import ColumnParallelLinear, vocab_parallel_cross_entropy
    from megatron.core.transformer.torch_norm import WrappedTorchNorm

    defaults = {"persist_layer_norm": True, "gradient_accumulation_fusion": True}
    config = tiny_config(Layout(tp=2), sequence_parallel=True, **defaults)
    config.perform_initialization = False
    logits, target = torch.arange(4.0).square().view(1, 1, 4), torch.tensor([[1]])
    with replace_mpu():
        assert WrappedTorchNorm(config, 4).weight.sequence_parallel
        ColumnParallelLinear(4, 4, config=config, init_method=None, tp_group=dist.group.WORLD)
        read = ("_TENSOR_MODEL_PARALLEL_GROUP", "_DATA_PARALLEL_GROUP")  # by this loss, on 0.16
        with mock.patch.multiple(mpu, **dict.fromkeys(read, dist.group.WORLD)):
            loss = vocab_parallel_cross_entropy(logits.chunk(2, -1)[dist.get_rank()], target, 0.3)
    wanted = torch.tensor([0.1, 0.7, 0.1, 0.1])
    torch.testing.assert_close(loss, -logits.log_softmax(-1) @ wanted)


@pytest.mark.ranks(2)
def test_a_premultiplied_sum_scales_each_ranks_part_as_on_nccl():
    own = torch.tensor([1.0, 10.0]) * (dist.get_rank() + 1)
    before, total, parts = own.clone(), own.clone(), torch.empty(2, 1)
    with replace_mpu():
        op = dist._make_nccl_premul_sum(0.5 + dist.get_rank())
        dist.all_reduce(total, op)
        dist.reduce_scatter_tensor(parts[0], own, op=op, async_op=True).wait()
        dist.reduce_scatter(parts[1], list(own.chunk(2)), op)
    assert total.tolist() == [3.5, 35]
    assert parts.flatten().tolist() == [total[dist.get_rank()]] * 2
    assert torch.equal(own, before)


@pytest.mark.ranks(4, timeout=30)
def test_ranks_may_give_new_group_lists_of_their_own_as_on_nccl():
    pair = [dist.get_rank() % 2, dist.get_rank() % 2 + 2]
    with replace_mpu():
        dist.all_reduce(total := torch.tensor(dist.get_rank()), group=dist.new_group(pair))
    assert total == sum(pair)


def test_a_tensor_survives_pickle_on_every_torch():
    with replace_mpu():
        assert pickle.loads(pickle.dumps(torch.arange(3))).tolist() == [0, 1, 2]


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
