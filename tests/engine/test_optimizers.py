"""The optimizers of Transformer Engine on a CPU, against torch's."""

import copy

import pytest
import torch
from torch.testing import assert_close

from pgkit import ConfigError
from pgkit.emulation.engine import multi_tensor
from pgkit.emulation.engine.optimizers import FusedAdam, FusedSGD

pytestmark = pytest.mark.newest
DRAWS = torch.randn(5, 256, generator=torch.Generator().manual_seed(0)).bfloat16().float()
START, GRADS = DRAWS[0], DRAWS[1:] / 1024
SETTINGS = {"lr": 0.01, "weight_decay": 0.1}
PRECISION_AWARE = {"master_weights": True, "use_decoupled_grad": True}


def stepped(optimizer, grads=GRADS):
    (weight,) = optimizer.param_groups[0]["params"]
    for grad in grads:
        decoupled = getattr(optimizer, "use_decoupled_grad", False)
        setattr(weight, "decoupled_grad" if decoupled else "grad", grad.clone())
        optimizer.step()
        optimizer.zero_grad()
    return weight.detach()


def built(kind, dtype=torch.float32, **settings):
    return kind([torch.nn.Parameter(START.to(dtype, copy=True))], **SETTINGS, **settings)


def test_adam_and_sgd_equal_torchs():
    assert_close(stepped(built(FusedAdam)), stepped(built(torch.optim.AdamW)))
    assert_close(stepped(built(FusedAdam, adam_w_mode=False)), stepped(built(torch.optim.Adam)))
    for settings in ({}, {"momentum": 0.9, "dampening": 0.5}, {"momentum": 0.9, "nesterov": True}):
        assert_close(*(stepped(built(kind, **settings)) for kind in (FusedSGD, torch.optim.SGD)))


@pytest.mark.parametrize("remainders", [False, True])
def test_master_weights_keep_every_bit_of_fp32(remainders):
    expected = stepped(built(FusedAdam))
    adam = built(FusedAdam, torch.bfloat16, store_param_remainders=remainders, **PRECISION_AWARE)
    weight, master = stepped(adam), adam.state_dict()["state"][0]["master_param"]
    assert_close(weight, expected.bfloat16(), atol=0, rtol=0)
    low_halves = expected.view(torch.int16)[::2]
    assert_close(master, low_halves if remainders else expected, atol=0, rtol=0)


@pytest.mark.parametrize(
    "narrow",
    [
        {"exp_avg_dtype": torch.bfloat16, "exp_avg_sq_dtype": torch.bfloat16},
        {"exp_avg_dtype": torch.float16, "exp_avg_sq_dtype": torch.float16},
        {"master_weight_dtype": torch.float16},
        {"store_param_remainders": True},
    ],
)
def test_narrow_states_follow_adamw_and_resume_from_a_state_dict(narrow):
    first, second = (built(FusedAdam, torch.bfloat16, **narrow, **PRECISION_AWARE) for _ in "12")
    second.param_groups[0]["params"][0].data.copy_(stepped(first, GRADS[:2]))
    saved = copy.deepcopy(first.state_dict())
    assert saved["param_groups"][0]["step"] == 2
    assert list(saved["state"][0]) == ["exp_avg", "exp_avg_sq", "master_param"]
    assert saved["state"][0]["exp_avg_sq"].dtype == torch.float32
    second.load_state_dict(saved)
    resumed = stepped(second, GRADS[2:])
    assert_close(resumed, stepped(first, GRADS[2:]), atol=0, rtol=0)
    assert_close(resumed.float(), stepped(built(torch.optim.AdamW)), atol=5e-4, rtol=2**-7)
    (state,) = second.state.values()
    assert state["exp_avg"].dtype == narrow.get("exp_avg_dtype", torch.float32)


def test_states_in_fp8_are_refused():
    with pytest.raises(ConfigError, match=r"FP8 .exp_avg_dtype=torch\.uint8"):
        built(FusedAdam, exp_avg_dtype=torch.uint8)


def test_norms_and_scaling_of_lists_flag_what_is_not_finite():
    flag, tensors = torch.zeros(1, dtype=torch.int), [START.bfloat16(), torch.empty(0), GRADS]
    apply = multi_tensor.multi_tensor_applier
    total, each = apply(multi_tensor.multi_tensor_l2norm, flag, [tensors], True)
    assert_close(each, torch.stack([START.norm(), GRADS.norm()]))
    assert_close(total, each.norm()[None])
    targets = [torch.empty(tensor.shape) for tensor in tensors]
    apply(multi_tensor.multi_tensor_scale, flag, [tensors, targets], 0.3)
    assert_close(targets, [tensor.float() * 0.3 for tensor in tensors])
    assert not flag
    apply(multi_tensor.multi_tensor_scale_tensor, flag, [[START / 0], targets[:1]], torch.ones(1))
    assert flag
