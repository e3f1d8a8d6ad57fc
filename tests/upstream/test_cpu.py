import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.moe import token_dispatcher

from pgkit import Layout, ProcessGroupCollection
from pgkit.emulation import cpu
from pgkit.models.layers.attention import TorchAttention
from pgkit.testing import run_ranks
from pgkit.upstream.torch import internals
from tests.models import MOE, build, global_batch, tiny_config, train

pytestmark = pytest.mark.newest
create = ProcessGroupCollection.create


def namespaces():
    """Every name in Megatron's modules and classes, and in the parts of torch that it calls."""
    modules = [module for name, module in sys.modules.items() if name.startswith("megatron.")]
    classes = [value for module in modules for value in vars(module).values()]
    classes = [c for c in classes if isinstance(c, type) and c.__module__.startswith("megatron")]
    owners = [*modules, *classes, torch, torch.cuda, torch.Tensor, dist, dist.ProcessGroup]
    return {(owner, name): value for owner in owners for name, value in vars(owner).items()}


@pytest.mark.ranks(2)
def test_everything_is_put_back_and_nothing_of_pgkit_stays_behind():
    before = namespaces()
    with create(Layout(tp=2, ep=2, expt_tp=1)) as groups:
        with pytest.raises(KeyError), groups.activate():
            raise KeyError
        after = namespaces()
        assert after.keys() == before.keys()
        assert [key for key in before if after[key] is not before[key]] == []
        train(*build(groups, **MOE, moe_aux_loss_coeff=0.1), groups, [0])
    for key, value in namespaces().items():
        if value is not before.get(key):
            assert not str(getattr(value, "__module__", "")).startswith("pgkit"), key
            assert not isinstance(value, dist.ProcessGroup | torch.Tensor), key


@pytest.mark.ranks(1)
def test_torch_compile_is_off_inside_the_block_only():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    double = torch.compile(lambda value: value * 2, backend=backend)
    with create(Layout()) as groups, groups.activate():
        assert (double(torch.ones(1)).item(), len(graphs)) == (2, 0)
    assert (double(torch.ones(1)).item(), len(graphs)) == (2, 1)


@pytest.mark.ranks(1)
def test_cuda_calls_land_on_the_cpu_in_backward_too():
    def use_cuda(*_):
        device = torch.cuda.current_device()
        assert torch.ones(1, device=device).cuda().to("cuda:0").new_empty(1, device=device).is_cpu
        assert torch.nn.Linear(1, 1).cuda().to(torch.device("cuda")).weight.is_cpu
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda.current_stream().record_event().synchronize()

    with create(Layout()) as groups, groups.activate():
        leaf = torch.ones(1, requires_grad=True)
        leaf.register_hook(use_cuda)
        leaf.backward()
        assert leaf.type() == "torch.FloatTensor"  # only Megatron is told otherwise
        with torch.device("meta"):
            assert torch.zeros(1).is_meta
    with pytest.raises((AssertionError, RuntimeError)):
        use_cuda()


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("name", "layout", "message"),
    [("_to_host", Layout(ep=2), "alltoall|all_to_all"), ("_all_gather", Layout(expt_tp=2), "size")],
)
def test_moe_dispatch_on_gloo_still_needs(name, layout, message):
    shim = getattr(cpu, name)
    stock = {"_to_host": lambda tensor, **_: tensor, "_all_gather": dist.all_gather}[name]
    with create(layout, timeout=20) as groups, groups.activate():
        for owner in (token_dispatcher, dist):
            vars(owner).update({key: stock for key, value in vars(owner).items() if value is shim})
        with pytest.raises((TypeError, RuntimeError), match=message):
            train(*build(groups, **MOE), groups, [0], lambda n: global_batch(n, ((1, 8), (1, 5))))


def nothing_is_rebound_for_cuda():
    stock = torch.zeros, torch.cuda.current_device, torch.Tensor.cuda
    on_cpu, on_gpu = create(Layout(), backend="gloo"), create(Layout())
    with on_cpu.activate(), on_gpu.activate():
        assert (torch.zeros, torch.cuda.current_device, torch.Tensor.cuda) == stock
        assert torch.zeros(1, device=on_gpu.device).is_cuda


@pytest.mark.cuda
def test_a_cuda_collection_gets_none_of_it():
    run_ranks(nothing_is_rebound_for_cuda, 1, backend="nccl")


@pytest.mark.ranks(1)
@pytest.mark.parametrize(
    "options", [{}, {"window_size": (2, 0)}, {"apply_query_key_layer_scaling": True}]
)
def test_attention_equals_megatrons_own(options):
    with create(Layout()) as groups, groups.activate():
        groups.rng.seed(1)
        config = tiny_config(Layout(), **options)
        inputs = [torch.randn(6, 2, heads, 4) for heads in (8, 4, 4)]
        hidden = torch.ones(2, 1, 6, 6, dtype=torch.bool).triu(1)
        hidden[0, :, 3:, 1] = True
        for kind, mask in ((AttnMaskType.causal, None), (AttnMaskType.padding, hidden)):
            if mask is None or "window_size" not in options:  # Megatron's window drops the mask
                ours, stock = (
                    attention(config, 3, kind, "self", pg_collection=groups)(*inputs, mask)
                    for attention in (TorchAttention, DotProductAttention)
                )
                torch.testing.assert_close(ours, stock)


@pytest.mark.ranks(2)
def test_torch_still_cannot_make_member_only_groups_itself():
    """When this fails, `new_named_group` can become `new_group`."""
    if dist.get_rank() == 0:
        dist.new_group([0], use_local_synchronization=True)
    with pytest.raises(RuntimeError):
        dist.new_group([0, 1], timeout=timedelta(seconds=1), use_local_synchronization=True)
    group = internals.new_named_group("ours", [1, 0], "gloo", timedelta(seconds=60), "test")
    assert (dist.get_process_group_ranks(group), group.rank()) == ([1, 0], 1 - dist.get_rank())
    dist.barrier(group)
    internals.destroy_group(group)
    assert not internals.is_alive(group)
