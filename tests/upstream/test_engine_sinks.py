"""Attention sinks in Megatron's own spec for Transformer Engine, under context parallelism."""

from unittest import mock

import pytest
import torch.distributed as dist
from megatron.core.models.gpt import gpt_layer_specs

from pgkit import Layout, replace_mpu
from pgkit.upstream.patches import turned_off
from tests.upstream.test_corrections import Case, agree, stock_step

SINKS = {"softmax_type": "learnable", "cp_comm_type": "a2a"}


def engine_spec(case, config):
    return gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec()


@pytest.mark.slow
@pytest.mark.ranks(2)
@pytest.mark.warm("engine")
def test_the_engines_sinks_get_one_ranks_gradient_under_cp():
    def step(layout):
        with replace_mpu(), mock.patch("tests.upstream.test_corrections.local_spec", engine_spec):
            return stock_step(case, layout)

    case = Case("engine_sinks_under_cp", SINKS, trained="softmax_offset")
    expected = step(Layout(ranks=[dist.get_rank()]))
    assert agree(step(Layout(cp=2)), expected)
    with turned_off(case.correction):
        assert step(Layout(cp=2))[0] == pytest.approx(2 * expected[0], rel=1e-4)
