"""A pass that is computed again gets its own routes and weights, and not the latest pass's."""

import pytest
import torch

from pgkit import Layout, ProcessGroupCollection
from pgkit.training import train_step
from tests.models import MOE, build, global_batch

BALANCED = MOE | {"moe_router_load_balancing_type": "seq_aux_loss", "moe_aux_loss_coeff": 3.0}
RECOMPUTE = {"recompute_granularity": "full", "recompute_method": "uniform"}
RECOMPUTE |= {"recompute_num_layers": 1}


def watch_gradient(_layer, _inputs, outputs):
    if outputs[0].requires_grad:
        outputs[0].register_hook(lambda grad: None)


@pytest.mark.ranks(2)
def test_also_where_a_stage_ends_in_a_tensor_that_has_a_hook():
    batch, norms = global_batch(0, [(1, 4), (1, 30), (1, 9)]), []
    for number, microbatch in enumerate(batch):
        routes = torch.tensor([number, 3]).expand(*microbatch["labels"].shape, 2, 2)
        microbatch["routed_experts"] = routes
    with ProcessGroupCollection.create(Layout(pp=2), timeout=60) as groups:
        for fields, hook in (({}, None), (RECOMPUTE, None), (RECOMPUTE, watch_gradient)):
            model, optimizer = build(groups, **BALANCED | fields)
            if hook:
                model[0].module.decoder.layers[0].register_forward_hook(hook)
            norms.append(train_step(model, optimizer, batch).grad_norm)
    assert norms == pytest.approx([norms[0]] * 3, abs=1e-5)
