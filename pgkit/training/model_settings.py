"""Settings of `TransformerConfig` that Megatron would ignore, get wrong, or fail on in a step.

Each function yields `(field, reason)` for what it refuses. None of them needs other ranks. A field
that the installed Megatron lacks reads as `None`, and one that is not named here is let through.
"""

import dataclasses
import inspect
import typing
from collections.abc import Iterator, Set
from importlib.util import find_spec
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.fusions.fused_bias_geglu import quick_gelu
from megatron.core.fusions.fused_bias_swiglu import bias_swiglu_impl
from megatron.core.tensor_parallel import random as megatron_random
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.moe.router import TopKRouter
from megatron.core.transformer.transformer_block import TransformerBlock
from torch.nn.functional import gelu, silu

from pgkit.upstream.megatron.versions import HAS_TRANSFORMER_ENGINE, MEGATRON

Refusals = Iterator[tuple[str, str]]

_ENGINE_KERNELS = (
    *("apply_rope_fusion", "cpu_offloading", "fine_grained_activation_offloading"),
    "batch_invariant_mode",
)
_ENGINE_KERNELS_OF_MOE = (
    *("moe_router_fusion", "moe_router_aux_loss_fusion", "moe_permute_fusion", "moe_latent_size"),
)
_ENGINE_LAYERS = (
    *("fp8", "fp4", "quant_recipe", "use_te_activation_func", "fused_single_qkv_rope"),
    *("batch_invariant_mode", "overlap_dispatch_backward_with_experts_wgrad"),
)
# Megatron's own training script does part of the work for these.
_OTHER_TRAINING_LOOPS = (
    *("hybrid_context_parallel", "dynamic_context_parallel", "sequence_packing_scheduler"),
    *("overlap_moe_expert_parallel_comm", "delay_wgrad_compute", "defer_embedding_wgrad_compute"),
    *("qk_clip", "moe_paged_stash", "moe_expert_rank_capacity_factor"),
    "moe_virtual_expert_load_balance",
)
_MUP = {
    "mup_embedding_mult": 1,
    "mup_output_mult": 1,
    "mup_attn_scale_power": 1,
    "mup_base_head_dim": None,
}
_AUXILIARY_LOSSES = ("aux_loss", "seq_aux_loss", "global_aux_loss", "none")
_LAYERS_OF_VARIANT = {
    "gated_delta_net": {"GatedDeltaNet"},
    "gdn": {"GatedDeltaNet"},
    "gdn2": {"GatedDeltaNet2"},
    "dsa": {"DSAttention", "DSGQACoreAttention"},
    "dsv4_hybrid": {"DSv4HybridAttention"},
}
# Words in Megatron's errors that do not name the field that they are about.
_FIELD_OF_WORDS = {
    "zero_centered_gamma": "layernorm_zero_centered_gamma",
    "persist_layer_norm": "persist_layer_norm",
    "memory_efficient_layer_norm": "memory_efficient_layer_norm",
    "gradient_accumulation_fusion": "gradient_accumulation_fusion",
    "Only LayerNorm": "normalization",
    "Softmax type": "softmax_type",
    "NVTE_": "attention_backend",
    "mHC": "enable_mhc_connections",
    "Hash-routed": "moe_num_hash_layers",
    "wide_residual": "wide_residual",
    "MTP KL": "mtp_kl_loss_weight",
    "instantiating MultiTokenPrediction": "mtp_num_layers",
    "MLASelfAttention": "multi_latent_attention",
    "get_config_for_layer": "heterogeneous_block_specs",
    "Context parallelism": "context_parallel_size",
}


class _AnyVersion:
    def __init__(self, config: TransformerConfig) -> None:
        self._config = config

    def __getattr__(self, name: str) -> Any:
        return getattr(self._config, name, None)


def parts_of(chunk: torch.nn.Module) -> set[str]:
    """The names of a chunk's classes and their bases, and of a few parts that have no class."""
    parts = {base.__name__ for kind in set(map(type, chunk.modules())) for base in kind.__mro__}
    for name, module in chunk.named_modules():
        if name.endswith(("q_layernorm", "kv_layernorm")) and list(module.parameters()):
            parts.add("query norm")
        if name.endswith(".linear_fc1") and ".experts." not in name:
            parts.add("dense MLP")
        slot = name.rpartition(".")[2]
        if slot in ("mlp", "self_attention") and not type(module).__module__.startswith(
            "megatron."
        ):
            parts.add(f"own {slot}")
    return parts


def field_blamed_by(error: Exception, config: TransformerConfig) -> str | None:
    """The field that an error from one of Megatron's constructors is about, if it is known."""
    fields = (field for words, field in _FIELD_OF_WORDS.items() if words in str(error))
    return next((field for field in fields if getattr(config, field, None)), None)


def refused_by_config(config: TransformerConfig, device: torch.device) -> Refusals:
    """What no layers could run. Every stage can tell these before it builds anything."""
    yield from _misspelled(config)
    c = _AnyVersion(config)
    if not (HAS_TRANSFORMER_ENGINE and device.type == "cuda"):
        no_kernels = "needs Transformer Engine and a GPU. Leave it out"
        for name in _ENGINE_KERNELS + (_ENGINE_KERNELS_OF_MOE if c.num_moe_experts else ()):
            if getattr(c, name):
                yield name, no_kernels
        if c.cross_entropy_loss_fusion and c.cross_entropy_fusion_impl == "te":
            yield "cross_entropy_fusion_impl", no_kernels
    if c.cross_entropy_loss_fusion:
        yield from _not_a_choice(config, "cross_entropy_fusion_impl")
        if c.cross_entropy_fusion_impl == "liger" and (
            device.type != "cuda" or not find_spec("liger_kernel")
        ):
            yield "cross_entropy_fusion_impl", "needs liger_kernel and a GPU. Give 'native'"
    if device.type != "cuda":
        if c.gradient_accumulation_fusion:
            yield "gradient_accumulation_fusion", "needs Apex and a GPU. Leave it out"
        if c.enable_autocast and c.autocast_dtype not in (None, _dtype_of_weights(c)):
            yield "enable_autocast", "casts on a GPU only. Leave it out, or set bf16=True"
    elif c.disable_bf16_reduced_precision_matmul and (
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction
    ):
        yield (
            "disable_bf16_reduced_precision_matmul",
            "is not read by Megatron-Core. Set "
            "torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False first",
        )
    if c.cuda_graph_impl == "local":
        yield (
            "enable_cuda_graph" if c.enable_cuda_graph else "cuda_graph_impl",
            "needs random streams that a CUDA graph can capture, which a collection's are not. "
            "Leave it out",
        )
    for prefix in ("", "expert_") if c.num_moe_experts else ("",):
        if (getattr(c, f"{prefix}gtp_weight_remat_size") or 1) > 1:
            yield (
                f"{prefix}tensor_parallel_num_weight_shards",
                f"gives a {prefix}gtp_weight_remat_size above 1, which pgkit does not train with. "
                "Leave both out",
            )
    if c.apply_residual_connection_post_layernorm:
        yield "apply_residual_connection_post_layernorm", "is read by no layer. Leave it out"
    for name, default in _MUP.items():
        if not c.use_mup and getattr(c, name) not in (None, default):
            yield name, "has no effect without use_mup=True. Set that too, or leave it out"
    for name in ("glu_linear_offset", "activation_func_clamp_value"):
        if getattr(c, name) and not c.gated_linear_unit:
            yield name, "has no effect without gated_linear_unit=True. Leave it out"
    if c.pipeline_model_parallel_size > 1:
        yield from _refused_in_a_pipeline(c)
    if c.num_moe_experts:
        for name in ("moe_router_score_function", "moe_router_dtype", "moe_token_dispatcher_type"):
            yield from _not_a_choice(config, name)
        if c.moe_expert_capacity_factor is not None:
            yield from _not_a_choice(config, "moe_token_drop_policy")
        yield from _refused_balancing(c)
        yield from _refused_with_experts(c, device)


def refused_by_model(config: TransformerConfig, parts: Set[str]) -> Refusals:
    """What the built model does not honour. `parts` are those of all its stages."""
    c = _AnyVersion(config)
    if not _has_engine_layers(parts):
        for name in _ENGINE_LAYERS:
            if getattr(c, name) and not (name == "quant_recipe" and c.use_kitchen):
                yield (
                    name,
                    "needs Transformer Engine's layers, and the model has none. Leave it out",
                )
        if c.fp32_residual_connection and _dtype_of_weights(c) != torch.float32:
            yield (
                "fp32_residual_connection",
                "gives fp32 inputs to 16-bit weights, which torch's layers refuse. Leave it out",
            )
    elif c.init_model_with_meta_device:
        yield "init_model_with_meta_device", "leaves the weights without storage. Leave it out"

    some_moe = not isinstance(c.moe_layer_freq, list) or any(c.moe_layer_freq)
    variant = c.experimental_attention_variant
    latent = {"MultiLatentAttention", "AbsorbedMLASelfAttention", "DSv4HybridAttention"}
    for name, asked, layers in (
        ("num_moe_experts", some_moe, {"BaseMoELayer"}),
        ("mtp_num_layers", True, {"MultiTokenPredictionBlock"}),
        ("multi_latent_attention", True, latent),
        ("experimental_attention_variant", True, _LAYERS_OF_VARIANT.get(variant, parts)),
        ("qk_layernorm", not c.multi_latent_attention, {"query norm", "DeltaNet"}),
        ("qk_l2_norm", True, {"L2Norm"}),
        ("moe_shortcut_connection", True, {"ShortcutMoEBlock"}),
        ("moe_mlp_glu_interleave_size", True, {"TEGroupedMLP"}),
    ):
        # A layer of the user's own reads the config as it likes.
        slot = "own mlp" if "moe" in name else None if "mtp" in name else "own self_attention"
        if asked and getattr(c, name) and not layers & parts and slot not in parts:
            wanted = " or ".join(sorted(layers))
            yield name, f"has no effect: the model has no {wanted}. Leave it out, or fix the spec"

    if "DotProductAttention" in parts and "TorchAttention" not in parts:
        use_ours = "Megatron's DotProductAttention. Use gpt_layer_spec"
        if c.window_size and (c.window_size[0] == -1 or c.window_size[1] != 0):
            yield "window_size", f"is masked wrongly by {use_ours}"
        fused = c.masked_softmax_fusion and (c.bf16 or c.fp16)
        if fused and not find_spec("scaled_masked_softmax_cuda"):
            yield "masked_softmax_fusion", f"needs Apex with {use_ours}"
    yield from _refused_activation(c, parts)


def refused_by_train_step(chunk: MegatronModule) -> Refusals:
    """What a training loop of the user's own may still do rightly."""
    c = _AnyVersion(chunk.config)
    for name in _OTHER_TRAINING_LOOPS:
        if getattr(c, name):
            yield name, "needs work that train_step does not do. Leave it out"
    overlaps = c.tp_comm_overlap and c.tensor_model_parallel_size > 1
    if overlaps and _has_engine_layers(parts_of(chunk)):
        yield "tp_comm_overlap", "needs buffers for microbatches of one size. Leave it out"
    partly = c.num_microbatches_with_partial_activation_checkpoints
    if partly is not None and c.pipeline_model_parallel_size > 1:
        yield (
            "num_microbatches_with_partial_activation_checkpoints",
            "is not supported by GPTModel. Use recompute_granularity",
        )
    for name in ("mtp_kl_loss_weight", "mtp_grad_scale_func") if c.mtp_num_layers else ():
        if getattr(c, name):
            yield name, "changes a loss that train_step computes itself. Leave it out"
    if c.dsa_indexer_loss_coeff and c.experimental_attention_variant in ("dsa", "dsv4_hybrid"):
        yield "dsa_indexer_loss_coeff", "adds a loss that train_step does not weigh. Give 0"


def refused_in_training(config: TransformerConfig, parts: Set[str]) -> Refusals:
    """What a model may have for as long as it is only run."""
    c = _AnyVersion(config)
    modules = c.recompute_modules if c.recompute_granularity == "selective" else ()
    if {"layernorm", "mla_up_proj"} & set(modules or ()) and _recompute_needs_engine():
        yield "recompute_modules", "needs Transformer Engine for norms in this Megatron. Drop them"
    if "mlp" in (modules or ()) and c.add_bias_linear and "dense MLP" in parts:
        # The MLP returns its bias, which becomes an output of the checkpoint that reads it.
        yield "recompute_modules", "never ends its backward pass with add_bias_linear. Drop 'mlp'"
    if c.num_moe_experts:
        yield from _refused_in_training_experts(c)


def refused_for_chunk(chunk: torch.nn.Module) -> Refusals:
    """What this chunk cannot be trained with, though other chunks of the model may."""
    for block in chunk.modules() if MEGATRON < (0, 17) else ():
        # 0.16 runs the last group of layers past the end of the block.
        if isinstance(block, TransformerBlock):
            c, count = block.config, len(block.layers)
            uniform = (c.recompute_granularity, c.recompute_method) == ("full", "uniform")
            if uniform and count % c.recompute_num_layers:
                yield "recompute_num_layers", f"does not divide a chunk's {count} layers. Give 1"


def setting_that_skips_hooks(config: TransformerConfig) -> str | None:
    """A setting under which a chunk is trained without a call of its `forward`."""
    if config.overlap_moe_expert_parallel_comm:
        return "overlap_moe_expert_parallel_comm=True"  # runs build_schedule_plan's pieces
    if config.cuda_graph_impl != "none" and "full_iteration" in (
        f"{config.cuda_graph_impl} {config.cuda_graph_scope}"
    ):
        return "a full_iteration CUDA graph"
    return None


def _misspelled(config: TransformerConfig) -> Refusals:
    for field in dataclasses.fields(config):
        value = getattr(config, field.name, None)
        kinds = [k for k in typing.get_args(field.type) or [field.type] if k is not type(None)]
        if isinstance(value, str) and kinds in ([int], [float]):
            yield field.name, "is a string. Give a number"
        if isinstance(value, str) and kinds == [bool] and value.lower() not in ("true", "1", ""):
            yield field.name, "is a string, which Megatron takes as true. Give True or False"


def _not_a_choice(config: TransformerConfig, name: str) -> Refusals:
    (hint,) = (field.type for field in dataclasses.fields(config) if field.name == name)
    literals = [h for h in (hint, *typing.get_args(hint)) if typing.get_origin(h) is typing.Literal]
    for choices in map(typing.get_args, literals):
        if getattr(config, name) not in (None, *choices):
            yield name, f"is not a choice in this Megatron. Give one of {choices}"


def _dtype_of_weights(c: _AnyVersion) -> object:
    return torch.float16 if c.fp16 else torch.bfloat16 if c.bf16 else c.params_dtype


def _has_engine_layers(parts: Set[str]) -> bool:
    return bool({"TransformerEngineBaseModule", "TELinear"} & parts)


def _recompute_needs_engine() -> bool:
    """Before 0.20 `CheckpointWithoutOutput` asks about FP8 even without Transformer Engine."""
    return MEGATRON < (0, 20) and not hasattr(megatron_random, "FP8GlobalStateManager")


def _refused_in_a_pipeline(c: _AnyVersion) -> Refusals:
    sent = torch.float32 if c.fp32_residual_connection else _dtype_of_weights(c)
    if c.pipeline_dtype != sent and not c.enable_autocast:
        why = " with fp32_residual_connection" if c.fp32_residual_connection else ""
        yield "pipeline_dtype", f"is not the dtype that the stages send{why}. Give {sent}"
    if c.use_ring_exchange_p2p and not hasattr(dist, "ring_exchange"):
        yield "use_ring_exchange_p2p", "needs a torch with ring_exchange. Leave it out"
    if c.mtp_standalone and not c.mtp_num_layers:
        yield "mtp_standalone", "is for Megatron to set, from the pipeline's layout. Leave it out"
    if c.overlap_p2p_comm and (c.batch_p2p_comm or not c.virtual_pipeline_model_parallel_size):
        yield "overlap_p2p_comm", "needs vpp and batch_p2p_comm=False. Set them, or leave it out"
    stages = c.pipeline_model_parallel_size
    if c.virtual_pipeline_model_parallel_size and c.microbatch_group_size_per_vp_stage < stages:
        yield "microbatch_group_size_per_vp_stage", f"is less than pp. Give {stages} or more"


def _refused_balancing(c: _AnyVersion) -> Refusals:
    kind, coefficient = c.moe_router_load_balancing_type, c.moe_aux_loss_coeff
    alone = [*_AUXILIARY_LOSSES, "sinkhorn"]
    alone += ["quantile_balancing"] if hasattr(TopKRouter, "quantile_balancing") else []
    if not (all(k in _AUXILIARY_LOSSES for k in kind) if isinstance(kind, list) else kind in alone):
        yield (
            "moe_router_load_balancing_type",
            f"would balance nothing. Give one of {alone}, or a list of auxiliary losses",
        )
    if kind in _AUXILIARY_LOSSES[:-1] and not isinstance(coefficient, int | float):
        yield "moe_aux_loss_coeff", "is for a list of balancing types. Give a number"
    if kind in ("sinkhorn", "quantile_balancing") and coefficient != 0:
        yield (
            "moe_aux_loss_coeff",
            f"cannot go with moe_router_load_balancing_type={kind!r}. Give 0",
        )


def _refused_with_experts(c: _AnyVersion, device: torch.device) -> Refusals:
    experts, topk = c.num_moe_experts, c.moe_router_topk
    if not 0 < topk <= experts:
        yield "moe_router_topk", f"is out of range. Give 1 to num_moe_experts, {experts}"
    if c.moe_apply_probs_on_input and topk != 1:
        yield "moe_apply_probs_on_input", "needs moe_router_topk=1. Set that, or leave it out"
    if c.moe_router_topk_limited_devices not in (None, 0, c.expert_model_parallel_size):
        yield (
            "moe_router_topk_limited_devices",
            "makes the routing depend on EP. Give moe_router_num_groups and moe_router_group_topk",
        )
    if (c.moe_router_num_groups or 1) > 1 and not c.moe_router_group_topk:
        yield "moe_router_num_groups", "has no effect without moe_router_group_topk. Set that too"
    if c.moe_token_dropping and c.moe_expert_capacity_factor is None:
        yield "moe_token_dropping", "is read by no layer. Give moe_expert_capacity_factor"
    if c.moe_pad_expert_input_to_capacity and c.moe_expert_capacity_factor * topk > experts:
        yield (
            "moe_expert_capacity_factor",
            f"pads an expert to more tokens than there are. Give at most {experts / topk:g}",
        )
    if device.type != "cuda":
        if c.moe_token_dispatcher_type == "flex":
            yield "moe_token_dispatcher_type", "needs DeepEP or HybridEP, and GPUs. Give 'alltoall'"
        if c.moe_megakernel_backend:
            yield "moe_megakernel_backend", "needs a GPU. Leave it out"
    if c.moe_shared_expert_intermediate_size:
        if c.add_bias_linear:
            yield (
                "add_bias_linear",
                "cannot go with moe_shared_expert_intermediate_size. Give False",
            )
        if c.use_grouped_gemm_for_shared_expert and not (
            HAS_TRANSFORMER_ENGINE and device.type == "cuda"
        ):
            yield "use_grouped_gemm_for_shared_expert", "needs Transformer Engine. Leave it out"


def _refused_in_training_experts(c: _AnyVersion) -> Refusals:
    kind = c.moe_router_load_balancing_type
    split = c.context_parallel_size > 1 or (
        c.sequence_parallel and c.tensor_model_parallel_size > 1
    )
    if kind in ("sinkhorn", "quantile_balancing") and split:
        yield (
            "moe_router_load_balancing_type",
            "needs whole, unpadded sequences on each rank. Use neither TP nor CP, or 'aux_loss'",
        )
    if kind == "quantile_balancing" and (
        c.moe_router_quantile_balancing_estimation_scope != "global_batch"
    ):
        yield (
            "moe_router_load_balancing_type",
            "fails unless a microbatch's tokens divide evenly among the experts. Set "
            "moe_router_quantile_balancing_estimation_scope='global_batch', from Megatron 0.21",
        )
    if (c.mlp_chunks_for_training or 1) > 1:
        yield "mlp_chunks_for_training", "counts the routers' losses once for each chunk. Give 1"


def _refused_activation(c: _AnyVersion, parts: Set[str]) -> Refusals:
    function, gated = c.activation_func, c.gated_linear_unit
    # The fused SwiGLU and the overlapped shared expert learnt to clamp in the same release.
    clamps = "clamp_value" in inspect.signature(bias_swiglu_impl).parameters
    if c.moe_shared_expert_overlap and "SharedExpertMLP" in parts and not clamps:
        for name in ("activation_func_clamp_value", "glu_linear_offset"):
            if getattr(c, name):
                yield name, "is ignored with moe_shared_expert_overlap=True. Leave that out"
    if not c.bias_activation_fusion or c.use_te_activation_func:
        return
    swiglu = function is silu and gated
    dense = swiglu or (function is gelu and (gated or c.add_bias_linear))
    expert = (swiglu and not c.add_bias_linear) or (function is quick_gelu and gated)
    if ("dense MLP" in parts and not dense) or ("SequentialMLP" in parts and not expert):
        yield "bias_activation_fusion", "has no kernel for this activation and bias. Leave it out"
    if c.activation_func_clamp_value and not (function is quick_gelu or (swiglu and clamps)):
        yield (
            "activation_func_clamp_value",
            "is ignored with bias_activation_fusion=True. Leave that out",
        )
