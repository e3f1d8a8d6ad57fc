"""`check_layouts`, on a model's author's own layers and on pgkit's training step."""

import functools

import pytest
import torch
from megatron.core import tensor_parallel
from megatron.core.transformer.mlp import MLP, MLPSubmodules

from pgkit import ConfigError, Layout
from pgkit.testing import CheckError, check_layouts
from tests import models
from tests.training.test_hybrid_model import hybrid
from tests.training.test_parity import ragged


class Scaled(torch.nn.Module):
    """A plain module around Megatron's gated MLP, with a scale on each rank's own tokens."""

    def __init__(self, groups, summed):
        super().__init__()
        linears = tensor_parallel.ColumnParallelLinear, tensor_parallel.RowParallelLinear
        config = models.tiny_config(groups.layout)
        parts = MLPSubmodules(linear_fc1=linears[0], linear_fc2=linears[1])
        self.mlp = MLP(config, parts, ffn_hidden_size=48, tp_group=groups.tp)
        self.scale, self.summed = torch.nn.Parameter(torch.ones(32)), summed

    def forward(self, rows):
        scale = self.scale
        if self.summed:
            scale = tensor_parallel.copy_to_tensor_model_parallel_region(scale)
        own = self.mlp(tensor_parallel.scatter_to_sequence_parallel_region(rows))[0] * scale
        return tensor_parallel.gather_from_sequence_parallel_region(own, False)


def backward(groups, summed=True):
    rows = torch.randn(4, 2, 32, generator=torch.Generator().manual_seed(groups.dp.rank()))
    Scaled(groups, summed)(rows).square().sum().backward()


def test_a_backward_pass_of_a_right_layer_is_equal():
    (verdict,) = check_layouts(backward, Layout(tp=2))
    assert verdict.compared["gradients of parameters"] == 3
    assert verdict.compared["outputs"] == 4
    assert "Not compared: DP itself; CUDA's kernels" in str(verdict)


def test_a_missing_sum_is_named():
    with pytest.raises(CheckError) as caught:
        check_layouts(functools.partial(backward, summed=False), [Layout(tp=2)])
    first = "Layout(world_size=2, tp=2) differs: the gradient of scale is each TP rank's own part"
    assert str(caught.value).startswith(f"{first}; their sum is right.")
    found = caught.value.verdict.difference
    assert (found.kind, found.step, found.ranks) == ("gradient", 1, (0, 1))


def idle(groups):
    pass


def test_a_function_that_computes_nothing_does_not_pass():
    with pytest.raises(CheckError, match=r"cannot compare: .* nothing was recorded"):
        check_layouts(idle, [Layout(tp=2)])
    with pytest.raises(ConfigError, match="not one or more layouts"):
        check_layouts(idle, [])


def train_experts(groups):
    model, optimizer = models.build(groups, tied=True, num_layers=2, **models.MOE)
    models.train(model, optimizer, groups, range(2), ragged)


def train_hybrid(groups):
    models.train(*hybrid(groups, "M*"), groups, range(2))


@pytest.mark.slow
@pytest.mark.newest
@pytest.mark.parametrize(
    ("train", "layouts"),
    [
        (train_experts, [Layout(tp=2, cp=2, ep=2, expt_tp=1), Layout(pp=2, ep=2)]),
        (train_hybrid, [Layout(tp=2, pp=2)]),
    ],
)
def test_pgkits_own_step_is_equal(train, layouts):
    for verdict in check_layouts(train, layouts):
        assert verdict.compared["shares of the norm"] > 0
