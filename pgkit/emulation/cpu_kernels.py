"""Give a CPU collection what Megatron would have picked without Transformer Engine and Apex.

Megatron picks their kernels once, at import, and those take CUDA tensors only. Where pgkit supplies
Transformer Engine, Megatron keeps that library's optimizers and final norm.
tests/engine/test_installed.py fails when one of these groups of names is no longer needed.
"""

from typing import Any

import torch
from megatron.core import utils

from pgkit.emulation.engine.supply import is_supplied
from pgkit.upstream.bindings import Bindings, Change
from pgkit.upstream.patches import Feature, Scope, find, patch, turned_off, under

_NORM = ".models.backends:WrappedTorchNorm"
_BLOCK = ".transformer.transformer_block"
_MULTI_TENSOR = ("multi_tensor_applier", "l2_norm_impl", "multi_tensor_scale_impl")


def _differing(path: str, **values: object) -> list[Change]:
    """Only the names that this Megatron has and picked otherwise, so that the rest cost nothing."""
    own = vars(module := find(path))
    changed = {name: value for name, value in values.items() if own.get(name, value) is not value}
    return [(module, changed)] if changed else []


@patch(
    "emulation",
    Scope.CPU,
    *under(".optimizer:", "Adam", "SGD", "USING_PYTORCH_OPTIMIZER"),
    *under(".optimizer.distrib_optimizer:", "Adam", "HAVE_APEX_OR_TE"),
    where_present=under(
        ".optimizer.distrib_optimizer:", "USING_TE_OPTIMIZER", "USING_APEX_OPTIMIZER"
    ),
    needed_by=Feature(),
)
def torch_optimizers() -> list[Change]:
    """Takes torch's optimizers for those of Transformer Engine and Apex. The flags also tell the
    distributed optimizer where the step count is."""
    return [
        *_differing(
            ".optimizer",
            Adam=torch.optim.AdamW,
            SGD=torch.optim.SGD,
            USING_PYTORCH_OPTIMIZER=True,
        ),
        *_differing(
            ".optimizer.distrib_optimizer",
            Adam=torch.optim.Adam,
            HAVE_APEX_OR_TE=False,
            USING_TE_OPTIMIZER=False,
            USING_APEX_OPTIMIZER=False,
        ),
    ]


@patch(
    "emulation",
    Scope.CPU,
    *under(".optimizer.clip_grads:", *_MULTI_TENSOR),
    ".optimizer.optimizer:multi_tensor_applier",
    where_present=(".optimizer.clip_grads:multi_tensor_scale_tensor_impl",),
    needed_by=Feature(),
)
def torch_multi_tensor_calls() -> list[Change]:
    """Takes torch's operations for the gradient norm, clipping, and the copies between 16-bit
    weights and their masters."""
    calls = {
        "multi_tensor_applier": utils.local_multi_tensor_applier,
        "l2_norm_impl": utils.local_multi_tensor_l2_norm,
        "multi_tensor_scale_impl": utils.local_multi_tensor_scale,
        "multi_tensor_scale_tensor_impl": None,
    }
    return [
        *_differing(".optimizer.clip_grads", **calls),
        *_differing(".optimizer.optimizer", **calls),
    ]


def _torch_norm(self: object, *args: object, **kwargs: object) -> object:
    return find(_NORM)


def _layer_norm(self: Any, input: torch.Tensor) -> torch.Tensor:
    weight = self.weight + 1 if self.zero_centered_gamma else self.weight
    return torch.nn.functional.layer_norm(input, self.hidden_size, weight, self.bias, self.eps)


@patch(
    "emulation",
    Scope.CPU,
    f"{_BLOCK}:LayerNormImpl",
    ".models.backends:LocalSpecProvider.layer_norm",
    f"{_BLOCK}:FusedLayerNorm.forward",
    uses=(_NORM, f"{_BLOCK}:HAVE_APEX"),
    where_present=(".models.gpt.gpt_layer_specs:LNImpl",),
    needed_by=Feature(),
)
def torch_norms() -> list[Change]:
    """Takes torch's norms. Even Megatron's local layers take Apex's, and a block ends in either
    library's."""
    changes = _differing(".models.gpt.gpt_layer_specs", LNImpl=find(_NORM))
    if not is_supplied():
        changes += _differing(_BLOCK, LayerNormImpl=find(_NORM))
    if find(_BLOCK).HAVE_APEX:
        changes += [
            (find(".models.backends:LocalSpecProvider"), {"layer_norm": _torch_norm}),
            # A spec that was made outside activate() names Apex's norm already.
            (find(_BLOCK).FusedLayerNorm, {"forward": _layer_norm}),
        ]
    return changes


@patch(
    "emulation",
    Scope.CPU,
    ".tensor_parallel.layers:_grad_accum_fusion_available",
    where_present=(
        ".transformer.moe.moe_utils:te_general_gemm",
        ".extensions.transformer_engine:te_general_gemm",
    ),
    needed_by=Feature(),
)
def torch_matmuls() -> list[Change]:
    """Takes torch's products for the router, and for the linear layers' weight gradients."""
    return [
        *_differing(".transformer.moe.moe_utils", te_general_gemm=None),
        *_differing(".extensions.transformer_engine", te_general_gemm=None),
        *_differing(".tensor_parallel.layers", _grad_accum_fusion_available=False),
    ]


@patch(
    "emulation",
    Scope.CPU,
    f"{_BLOCK}:get_cpu_offload_context",
    ".transformer.attention:SplitAlongDim",
    needed_by=Feature(),
)
def no_engine_helpers() -> list[Change]:
    """Leaves out Transformer Engine's offloading context, which every block makes, and its split of
    the attention's projection."""
    return [
        *_differing(_BLOCK, get_cpu_offload_context=None),
        *_differing(".transformer.attention", SplitAlongDim=None),
    ]


@patch(
    "emulation",
    Scope.CPU,
    ".models.vision.clip_vit_model:CLIPViTModel.__init__",
    uses=(f"{_BLOCK}:LayerNormImpl",),
    needed_by=Feature(),
)
def vision_norm() -> list[Change]:
    """Makes a block's final norm the vision model's default, in place of one that it cannot
    build."""
    init = find(".models.vision.clip_vit_model:CLIPViTModel.__init__")
    norm = find(f"{_BLOCK}:LayerNormImpl")
    defaults = tuple(norm if isinstance(each, type) else each for each in init.__defaults__)
    return [(init, {"__defaults__": defaults})]


def leaving_the_engines_kernels() -> Bindings:
    """For while Transformer Engine is supplied, whose kernels take a CPU's tensors."""
    return turned_off(torch_optimizers.name, torch_multi_tensor_calls.name, no_engine_helpers.name)
