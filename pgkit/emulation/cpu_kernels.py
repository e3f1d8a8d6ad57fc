"""Give a CPU collection what Megatron would have picked without Transformer Engine and Apex.

Megatron picks their kernels once, at import, and those take CUDA tensors only.
tests/engine/test_installed.py fails when one of these groups of names is no longer needed.
"""

from types import ModuleType

import megatron.core.optimizer
import torch
from megatron.core import utils
from megatron.core.extensions import transformer_engine as engine
from megatron.core.models import backends
from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.models.vision import clip_vit_model
from megatron.core.optimizer import clip_grads, distrib_optimizer, optimizer
from megatron.core.tensor_parallel import layers
from megatron.core.transformer import attention, transformer_block
from megatron.core.transformer.moe import moe_utils

from pgkit.upstream.bindings import Change


def _differing(module: ModuleType, **values: object) -> list[Change]:
    """Only the names that this Megatron has and picked otherwise, so that the rest cost nothing."""
    own = vars(module)
    changed = {name: value for name, value in values.items() if own.get(name, value) is not value}
    return [(module, changed)] if changed else []


def torch_optimizers() -> list[Change]:
    """The flags also tell the distributed optimizer's `state_dict` where the step count is."""
    return [
        *_differing(
            megatron.core.optimizer,
            Adam=torch.optim.AdamW,
            SGD=torch.optim.SGD,
            USING_PYTORCH_OPTIMIZER=True,
        ),
        *_differing(
            distrib_optimizer,
            Adam=torch.optim.Adam,
            HAVE_APEX_OR_TE=False,
            USING_TE_OPTIMIZER=False,
            USING_APEX_OPTIMIZER=False,
        ),
    ]


def torch_multi_tensor_calls() -> list[Change]:
    """The gradient norm, clipping, and the copies between 16-bit weights and their masters."""
    calls = {
        "multi_tensor_applier": utils.local_multi_tensor_applier,
        "l2_norm_impl": utils.local_multi_tensor_l2_norm,
        "multi_tensor_scale_impl": utils.local_multi_tensor_scale,
        "multi_tensor_scale_tensor_impl": None,
    }
    return [*_differing(clip_grads, **calls), *_differing(optimizer, **calls)]


def _torch_norm(self: object, *args: object, **kwargs: object) -> object:
    return backends.WrappedTorchNorm


def _layer_norm(self: transformer_block.FusedLayerNorm, input: torch.Tensor) -> torch.Tensor:
    weight = self.weight + 1 if self.zero_centered_gamma else self.weight
    return torch.nn.functional.layer_norm(input, self.hidden_size, weight, self.bias, self.eps)


def torch_norms() -> list[Change]:
    """Even Megatron's local layers take Apex's norm, and a block ends in either library's."""
    vision = clip_vit_model.CLIPViTModel.__init__
    defaults = tuple(
        backends.WrappedTorchNorm if default is clip_vit_model.NORM_IMPL else default
        for default in vision.__defaults__
    )
    changes: list[Change] = [
        *_differing(transformer_block, LayerNormImpl=backends.WrappedTorchNorm),
        *_differing(gpt_layer_specs, LNImpl=backends.WrappedTorchNorm),
        # Without Transformer Engine, its default is a class that it cannot build.
        (vision, {"__defaults__": defaults}),
    ]
    if transformer_block.HAVE_APEX:
        changes += [
            (backends.LocalSpecProvider, {"layer_norm": _torch_norm}),
            # A spec that was made outside activate() names Apex's norm already.
            (transformer_block.FusedLayerNorm, {"forward": _layer_norm}),
        ]
    return changes


def torch_matmuls() -> list[Change]:
    """The router's product, and the linear layers' weight gradients."""
    return [
        *_differing(moe_utils, te_general_gemm=None),
        *_differing(engine, te_general_gemm=None),
        *_differing(layers, _grad_accum_fusion_available=False),
    ]


def no_engine_helpers() -> list[Change]:
    """Every block makes an offloading context, and every attention splits its projection."""
    return [
        *_differing(transformer_block, get_cpu_offload_context=None),
        *_differing(attention, SplitAlongDim=None),
    ]


def torch_kernels() -> list[Change]:
    return [
        *torch_optimizers(),
        *torch_multi_tensor_calls(),
        *torch_norms(),
        *torch_matmuls(),
        *no_engine_helpers(),
    ]
