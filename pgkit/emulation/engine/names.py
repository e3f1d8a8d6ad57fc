"""The names of Transformer Engine on a CPU, by their module in the real library.

A name under `_refused` can be imported, and raises when it is used. It is here because programs
import it without a guard. All other names are absent, so that a probe for one finds none.
"""

from types import ModuleType

from pgkit.emulation.engine import (
    activations,
    attention,
    base,
    cross_entropy,
    lacking,
    linear,
    multi_tensor,
    norms,
    optimizers,
    packed,
    permutation,
    products,
    rotary,
    router,
)


def _of(module: ModuleType, names: str) -> dict[str, object]:
    return {name: getattr(module, name) for name in names.split()}


def _refused(names: str) -> dict[str, object]:
    return {name: lacking.lacking(name) for name in names.split()}


_LAYERS = (
    _of(linear, "Linear LayerNormLinear GroupedLinear")
    | _of(norms, "LayerNorm RMSNorm")
    | _refused("LayerNormMLP initialize_ub")
)
_ATTENTION = _of(attention, "DotProductAttention")
_PERMUTATION = _of(
    permutation,
    "moe_permute moe_permute_with_probs moe_permute_and_pad_with_probs moe_unpermute "
    "moe_sort_chunks_by_index moe_sort_chunks_by_index_with_probs",
)
_FP8_CONTEXTS = _of(lacking, "fp8_autocast fp8_model_init")
_CONTEXTS = _FP8_CONTEXTS | _of(lacking, "autocast quantized_model_init")
_KINDS = ("fp8", "mxfp8", "nvfp4", "fp8_block_scaling")
_FP8 = (
    _FP8_CONTEXTS
    | _of(lacking, "FP8GlobalStateManager")
    | {f"check_{kind}_support": lacking.check_support for kind in _KINDS}
)
_FP8_QUERIES = _of(lacking, "get_default_recipe") | {
    f"is_{kind}_available": lacking.is_available for kind in (*_KINDS, "fp8_ue5m3")
}
_DEVICE_QUERIES = _of(lacking, "is_bf16_available get_device_compute_capability get_cudnn_version")
_RECIPES = _of(
    lacking,
    "Format Recipe DelayedScaling Float8CurrentScaling Float8BlockScaling MXFP8BlockScaling "
    "NVFP4BlockScaling CustomRecipe",
)

NAMES: dict[str, dict[str, object]] = {
    "transformer_engine.pytorch": (
        _LAYERS
        | _ATTENTION
        | _PERMUTATION
        | _CONTEXTS
        | _FP8_QUERIES
        | _DEVICE_QUERIES
        | _of(attention, "CPLoadBalancingStrategy")
        | _of(activations, "checkpoint CudaRNGStatesTracker get_cpu_offload_context")
        | _of(cross_entropy, "parallel_cross_entropy")
        | _refused("TransformerLayer MultiheadAttention Fp8Padding Fp8Unpadding")
    ),
    "transformer_engine.pytorch.attention": _ATTENTION,
    "transformer_engine.pytorch.attention.dot_product_attention.utils": _of(
        packed, "get_full_cu_seqlens"
    ),
    "transformer_engine.pytorch.attention.rope": _of(
        rotary, "apply_rotary_pos_emb apply_fused_qkv_rotary_pos_emb"
    ),
    "transformer_engine.pytorch.cpp_extensions": _of(products, "general_gemm"),
    "transformer_engine.pytorch.cpu_offload": _of(activations, "get_cpu_offload_context"),
    "transformer_engine.pytorch.cross_entropy": _of(cross_entropy, "parallel_cross_entropy"),
    "transformer_engine.pytorch.distributed": _of(
        activations,
        "checkpoint CudaRNGStatesTracker activation_recompute_forward get_all_rng_states "
        "set_all_rng_states",
    ),
    "transformer_engine.pytorch.module": _LAYERS,
    "transformer_engine.pytorch.module.base": (
        _of(base, "TransformerEngineBaseModule") | _of(products, "get_dummy_wgrad")
    ),
    "transformer_engine.pytorch.module.grouped_linear": _of(linear, "GroupedLinear"),
    "transformer_engine.pytorch.module.layernorm_linear": _of(linear, "LayerNormLinear"),
    "transformer_engine.pytorch.module.linear": _of(linear, "Linear"),
    "transformer_engine.pytorch.optimizers": (
        _of(optimizers, "FusedAdam FusedSGD")
        | _of(multi_tensor, "multi_tensor_applier multi_tensor_l2norm")
        | _of(multi_tensor, "multi_tensor_scale multi_tensor_scale_tensor")
    ),
    "transformer_engine.pytorch.permutation": _PERMUTATION,
    "transformer_engine.pytorch.router": _of(
        router,
        "fused_topk_with_score_function fused_compute_score_for_moe_aux_loss fused_moe_aux_loss",
    ),
    "transformer_engine.pytorch.utils": (
        _of(rotary, "SplitAlongDim") | _DEVICE_QUERIES | _of(lacking, "is_bf16_compatible")
    ),
    "transformer_engine_torch": _of(packed, "thd_get_partitioned_indices") | _of(lacking, "DType"),
    # FP8, and the rest that needs a GPU
    "transformer_engine.common.recipe": _RECIPES,
    "transformer_engine.pytorch.float8_tensor": _refused("Float8Tensor"),
    "transformer_engine.pytorch.fp8": _FP8 | _RECIPES,
    "transformer_engine.pytorch.ops": _refused("Sequential FusibleOperation"),
    "transformer_engine.pytorch.quantization": _FP8 | _CONTEXTS | _FP8_QUERIES,
    "transformer_engine.pytorch.quantized_tensor": _refused("QuantizedTensor"),
    "transformer_engine.pytorch.tensor": _refused("QuantizedTensor"),
    "transformer_engine.pytorch.tensor.float8_tensor": _refused("Float8Tensor Float8Quantizer"),
    "transformer_engine.pytorch.tensor.mxfp8_tensor": (
        _refused("MXFP8Tensor") | _of(lacking, "MXFP8Quantizer")
    ),
}
