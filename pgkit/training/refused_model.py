"""Settings of `TransformerConfig` that Megatron would ignore, get wrong, or fail on in a step.

The rows read the config's fields, and the facts that `refusals.py` adds. A field that is not named
here is let through.
"""

import inspect
from importlib.util import find_spec

import torch
import torch.distributed as dist
from megatron.core.fusions.fused_bias_geglu import quick_gelu
from megatron.core.fusions.fused_bias_swiglu import bias_swiglu_impl
from megatron.core.tensor_parallel import random as megatron_random
from megatron.core.transformer.moe.router import TopKRouter
from torch.nn.functional import gelu, silu

from pgkit.refusals import Refusal, SettingsView
from pgkit.upstream.megatron.versions import MEGATRON

_BALANCING = "moe_router_load_balancing_type"
_AUXILIARY_LOSSES = ("aux_loss", "seq_aux_loss", "global_aux_loss", "none")
_BY_SEQUENCE = ("sinkhorn", "quantile_balancing")
_LATENT_LAYERS = {"MultiLatentAttention", "AbsorbedMLASelfAttention", "DSv4HybridAttention"}
_LAYERS_OF_VARIANT = {
    "gated_delta_net": {"GatedDeltaNet"},
    "gdn": {"GatedDeltaNet"},
    "gdn2": {"GatedDeltaNet2"},
    "dsa": {"DSAttention", "DSGQACoreAttention"},
    "dsv4_hybrid": {"DSv4HybridAttention"},
}
_NO_KERNELS = (
    "needs Transformer Engine and a GPU. Leave it out, or with no GPU build and run the model "
    "inside replace_mpu()"
)
_NO_LAYERS = "needs Transformer Engine's layers, and the model has none. Leave it out"
# The fused SwiGLU and the overlapped shared expert learnt to clamp in the same release.
_SWIGLU_CLAMPS = "clamp_value" in inspect.signature(bias_swiglu_impl).parameters


def _dtype_of_weights(c: SettingsView) -> object:
    return torch.float16 if c.fp16 else torch.bfloat16 if c.bf16 else c.params_dtype


def _sends_another_dtype(c: SettingsView) -> bool:
    sent = torch.float32 if c.fp32_residual_connection else _dtype_of_weights(c)
    return c.pipeline_dtype != sent and not c.enable_autocast


def _balances(c: SettingsView) -> bool:
    kind = c.moe_router_load_balancing_type
    if isinstance(kind, list):
        return all(each in _AUXILIARY_LOSSES for each in kind)
    if kind == "quantile_balancing":
        return hasattr(TopKRouter, kind)
    return kind in (*_AUXILIARY_LOSSES, "sinkhorn")


def _has_engine_layers(c: SettingsView) -> bool:
    return bool({"TransformerEngineBaseModule", "TELinear"} & c.parts)


def _lacks(c: SettingsView, *layers: str, unless_own: str = "") -> bool:
    """An `mlp` or a `self_attention` of the user's own reads the config as it likes."""
    return not c.parts & {*layers, f"own {unless_own}"}


def _has_stock_attention(c: SettingsView) -> bool:
    return "DotProductAttention" in c.parts and "TorchAttention" not in c.parts


def _is_swiglu(c: SettingsView) -> bool:
    return bool(c.activation_func is silu and c.gated_linear_unit)


def _has_no_fused_kernel(c: SettingsView) -> bool:
    function, gated = c.activation_func, c.gated_linear_unit
    dense = _is_swiglu(c) or (function is gelu and (gated or c.add_bias_linear))
    expert = (_is_swiglu(c) and not c.add_bias_linear) or (function is quick_gelu and gated)
    return ("dense MLP" in c.parts and not dense) or ("SequentialMLP" in c.parts and not expert)


def _fusion_drops_the_clamp(c: SettingsView) -> bool:
    clamps = c.activation_func is quick_gelu or (_is_swiglu(c) and _SWIGLU_CLAMPS)
    return c.bias_activation_fusion and not c.use_te_activation_func and not clamps


def _recomputes(c: SettingsView, *modules: str) -> bool:
    return c.recompute_granularity == "selective" and bool({*modules} & {*c.recompute_modules})


def _splits_sequences(c: SettingsView) -> bool:
    under_tp = c.sequence_parallel and c.tensor_model_parallel_size > 1
    return bool(under_tp or c.context_parallel_size > 1)


ANY_MODEL = (
    Refusal(
        "apply_rope_fusion cpu_offloading fine_grained_activation_offloading batch_invariant_mode",
        _NO_KERNELS,
        lambda c: not c.has_kernels,
    ),
    Refusal(
        "cross_entropy_fusion_impl",
        _NO_KERNELS,
        lambda c: (
            c.cross_entropy_loss_fusion
            and c.cross_entropy_fusion_impl == "te"
            and not c.has_kernels
        ),
    ),
    Refusal(
        "cross_entropy_fusion_impl",
        "needs a GPU and the package that it names. Give 'native'",
        lambda c: (
            c.cross_entropy_loss_fusion
            and c.cross_entropy_fusion_impl == "liger"
            and not (c.on_gpu and find_spec("liger_kernel"))
        ),
    ),
    Refusal(
        "gradient_accumulation_fusion", "needs Apex and a GPU. Leave it out", lambda c: not c.on_gpu
    ),
    Refusal(
        "enable_autocast",
        "casts on a GPU only. Leave it out, or set bf16=True",
        lambda c: not c.on_gpu and c.autocast_dtype not in (None, _dtype_of_weights(c)),
    ),
    Refusal(
        "disable_bf16_reduced_precision_matmul",
        "is not read by Megatron-Core. Set "
        "torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False first",
        lambda c: c.on_gpu and torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction,
    ),
    Refusal(
        "enable_cuda_graph cuda_graph_impl",
        "gives a local CUDA graph, which cannot capture a collection's random streams. "
        "Leave it out",
        lambda c: c.cuda_graph_impl == "local",
    ),
    Refusal(
        "tensor_parallel_num_weight_shards",
        "gives a gtp_weight_remat_size above 1, which pgkit does not train with. Leave both out",
        lambda c: (c.gtp_weight_remat_size or 1) > 1,
        allowed=(),
    ),
    Refusal("apply_residual_connection_post_layernorm", "is read by no layer. Leave it out"),
    Refusal(
        "mup_embedding_mult mup_output_mult mup_attn_scale_power mup_base_head_dim",
        "has no effect without use_mup=True. Set that too, or leave it out",
        lambda c: not c.use_mup,
        allowed=(None, 1),
    ),
    Refusal(
        "glu_linear_offset activation_func_clamp_value",
        "has no effect without gated_linear_unit=True. Leave it out",
        lambda c: not c.gated_linear_unit,
    ),
)

IN_A_PIPELINE = (
    Refusal(
        "pipeline_dtype",
        "is not the dtype that the stages send. Give that of the weights, or torch.float32 with "
        "fp32_residual_connection",
        _sends_another_dtype,
        allowed=(),
    ),
    Refusal(
        "use_ring_exchange_p2p",
        "needs a torch with ring_exchange. Leave it out",
        lambda c: not hasattr(dist, "ring_exchange"),
    ),
    Refusal(
        "mtp_standalone",
        "is for Megatron to set, from the pipeline's layout. Leave it out",
        lambda c: not c.mtp_num_layers,
    ),
    Refusal(
        "overlap_p2p_comm",
        "needs vpp and batch_p2p_comm=False. Set them, or leave it out",
        lambda c: c.batch_p2p_comm or not c.virtual_pipeline_model_parallel_size,
    ),
    Refusal(
        "microbatch_group_size_per_vp_stage",
        "is less than pp, under vpp. Give the number of stages or more",
        lambda c: (
            c.virtual_pipeline_model_parallel_size
            and c.microbatch_group_size_per_vp_stage < c.pipeline_model_parallel_size
        ),
        allowed=(None,),
    ),
)

WITH_EXPERTS = (
    Refusal(
        "moe_router_fusion moe_router_aux_loss_fusion moe_permute_fusion moe_latent_size",
        _NO_KERNELS,
        lambda c: not c.has_kernels,
    ),
    Refusal(
        "expert_tensor_parallel_num_weight_shards",
        "gives an expert_gtp_weight_remat_size above 1, which pgkit does not train with. "
        "Leave both out",
        lambda c: (c.expert_gtp_weight_remat_size or 1) > 1,
        allowed=(),
    ),
    Refusal(
        _BALANCING,
        "would balance nothing unless it is 'sinkhorn', 'quantile_balancing' where Megatron has "
        f"that, or one or a list of {_AUXILIARY_LOSSES}. Give one of those",
        lambda c: not _balances(c),
        allowed=(),
    ),
    Refusal(
        "moe_aux_loss_coeff",
        "is a list, for one balancing type. Give a number",
        lambda c: (
            c.moe_router_load_balancing_type in _AUXILIARY_LOSSES[:-1]
            and not isinstance(c.moe_aux_loss_coeff, int | float)
        ),
        allowed=(),
    ),
    Refusal(
        "moe_aux_loss_coeff",
        "cannot go with 'sinkhorn' or 'quantile_balancing'. Give 0",
        lambda c: c.moe_router_load_balancing_type in _BY_SEQUENCE,
        allowed=(0,),
    ),
    Refusal(
        "moe_router_topk",
        "is out of range. Give 1 to num_moe_experts",
        lambda c: not 0 < c.moe_router_topk <= c.num_moe_experts,
        allowed=(),
    ),
    Refusal(
        "moe_apply_probs_on_input",
        "needs moe_router_topk=1. Set that, or leave it out",
        lambda c: c.moe_router_topk != 1,
    ),
    Refusal(
        "moe_router_topk_limited_devices",
        "makes the routing depend on EP. Give moe_router_num_groups and moe_router_group_topk",
        lambda c: c.moe_router_topk_limited_devices != c.expert_model_parallel_size,
    ),
    Refusal(
        "moe_router_num_groups",
        "has no effect without moe_router_group_topk. Set that too",
        lambda c: c.moe_router_num_groups > 1 and not c.moe_router_group_topk,
    ),
    Refusal(
        "moe_token_dropping",
        "is read by no layer. Give moe_expert_capacity_factor",
        lambda c: c.moe_expert_capacity_factor is None,
    ),
    Refusal(
        "moe_expert_capacity_factor",
        "pads an expert to more tokens than there are. Give at most the experts over the top k",
        lambda c: (
            c.moe_pad_expert_input_to_capacity
            and c.moe_expert_capacity_factor * c.moe_router_topk > c.num_moe_experts
        ),
    ),
    Refusal(
        "moe_token_dispatcher_type",
        "is the flex dispatcher, which needs DeepEP or HybridEP, and GPUs. Give 'alltoall'",
        lambda c: c.moe_token_dispatcher_type == "flex" and not c.on_gpu,
    ),
    Refusal("moe_megakernel_backend", "needs a GPU. Leave it out", lambda c: not c.on_gpu),
    Refusal(
        "add_bias_linear",
        "cannot go with moe_shared_expert_intermediate_size. Give False",
        lambda c: c.moe_shared_expert_intermediate_size,
    ),
    Refusal(
        "use_grouped_gemm_for_shared_expert",
        _NO_KERNELS,
        lambda c: c.moe_shared_expert_intermediate_size and not c.has_kernels,
    ),
)

IN_A_HYBRID = (
    Refusal("mtp_num_layers cpu_offloading", "is not supported in a hybrid model. Leave it out"),
    Refusal(
        "virtual_pipeline_model_parallel_size",
        "needs Megatron 0.17 in a hybrid model. Use a layout without vpp",
        lambda c: MEGATRON < (0, 17),
    ),
    Refusal(
        "recompute_granularity",
        "is ignored by a hybrid model before Megatron 0.18. Give 'selective'",
        lambda c: MEGATRON < (0, 18),
        allowed=(None, "selective"),
    ),
    Refusal(
        "use_mamba_mem_eff_path",
        "gives a Mamba that takes no packed rows. Leave it out",
        allowed=(True,),
    ),
    Refusal(
        "linear_cp_layout",
        "is not the order in which a step gives tokens to the ranks. Leave it out",
        lambda c: c.context_parallel_size > 1,
        allowed=(None, "zigzag"),
    ),
)


def needing_kernels(*, with_experts: bool) -> list[Refusal]:
    """The rows for the settings that need Transformer Engine's kernels."""
    rows = [*ANY_MODEL, *WITH_EXPERTS] if with_experts else list(ANY_MODEL)
    return [row for row in rows if row.reason == _NO_KERNELS]


def _needs_layer(name: str, *layers: str, unless_own: str = "") -> Refusal:
    reason = f"has no effect: the model has no {' or '.join(layers)}. Leave it out, or fix the spec"
    return Refusal(name, reason, lambda c: _lacks(c, *layers, unless_own=unless_own))


BY_THE_LAYERS = (
    Refusal(
        "fp8 fp4 use_te_activation_func fused_single_qkv_rope batch_invariant_mode "
        "overlap_dispatch_backward_with_experts_wgrad",
        _NO_LAYERS,
        lambda c: not _has_engine_layers(c),
    ),
    Refusal("quant_recipe", _NO_LAYERS, lambda c: not (_has_engine_layers(c) or c.use_kitchen)),
    Refusal(
        "fp32_residual_connection",
        "gives fp32 inputs to 16-bit weights, which torch's layers refuse. Leave it out",
        lambda c: not _has_engine_layers(c) and _dtype_of_weights(c) != torch.float32,
    ),
    Refusal(
        "init_model_with_meta_device",
        "leaves Transformer Engine's weights without storage. Leave it out",
        _has_engine_layers,
    ),
    Refusal(
        "num_moe_experts",
        "has no effect: the model has no BaseMoELayer. Leave it out, or fix the spec",
        lambda c: (
            _lacks(c, "BaseMoELayer", unless_own="mlp")
            and (not isinstance(c.moe_layer_freq, list) or any(c.moe_layer_freq))
        ),
    ),
    _needs_layer("mtp_num_layers", "MultiTokenPredictionBlock"),
    _needs_layer("multi_latent_attention", *sorted(_LATENT_LAYERS), unless_own="self_attention"),
    Refusal(
        "experimental_attention_variant",
        "has no effect: the model has no such attention. Leave it out, or fix the spec",
        lambda c: (
            (layers := _LAYERS_OF_VARIANT.get(c.experimental_attention_variant))
            and _lacks(c, *layers, unless_own="self_attention")
        ),
    ),
    Refusal(
        "qk_layernorm",
        "has no effect: the model has no query norm. Leave it out, or fix the spec",
        lambda c: (
            not c.multi_latent_attention
            and _lacks(c, "query norm", "DeltaNet", unless_own="self_attention")
        ),
    ),
    _needs_layer("qk_l2_norm", "L2Norm", unless_own="self_attention"),
    _needs_layer("moe_shortcut_connection", "ShortcutMoEBlock", unless_own="mlp"),
    _needs_layer("moe_mlp_glu_interleave_size", "TEGroupedMLP", unless_own="mlp"),
    Refusal(
        "window_size",
        "is masked wrongly by Megatron's DotProductAttention. Use gpt_layer_spec",
        lambda c: _has_stock_attention(c) and (c.window_size[0] == -1 or c.window_size[1] != 0),
    ),
    Refusal(
        "masked_softmax_fusion",
        "needs Apex with Megatron's DotProductAttention in 16 bits. Use gpt_layer_spec",
        lambda c: (
            _has_stock_attention(c)
            and (c.bf16 or c.fp16)
            and not find_spec("scaled_masked_softmax_cuda")
        ),
    ),
    Refusal(
        "activation_func_clamp_value glu_linear_offset",
        "is ignored with moe_shared_expert_overlap=True before Megatron 0.20. Leave that out",
        lambda c: (
            c.moe_shared_expert_overlap and "SharedExpertMLP" in c.parts and not _SWIGLU_CLAMPS
        ),
    ),
    Refusal(
        "bias_activation_fusion",
        "has no kernel for this activation and bias. Leave it out",
        lambda c: not c.use_te_activation_func and _has_no_fused_kernel(c),
    ),
    Refusal(
        "activation_func_clamp_value",
        "is ignored by this activation's kernel for bias_activation_fusion. Leave that out",
        _fusion_drops_the_clamp,
    ),
    Refusal(
        "bias_activation_fusion",
        "clamps before it adds the bias, unless the experts are Transformer Engine's grouped ones. "
        "Leave it out",
        lambda c: (
            c.activation_func is quick_gelu
            and c.activation_func_clamp_value is not None
            and c.add_bias_linear
            and "SequentialMLP" in c.parts
        ),
    ),
)

IN_TRAINING = (
    Refusal(
        "recompute_modules",
        "needs Transformer Engine for 'layernorm' and 'mla_up_proj' before Megatron 0.20. "
        "Drop them",
        lambda c: (
            _recomputes(c, "layernorm", "mla_up_proj")
            and MEGATRON < (0, 20)
            and not hasattr(megatron_random, "FP8GlobalStateManager")
        ),
    ),
    # The MLP returns its bias, which becomes an output of the checkpoint that reads it.
    Refusal(
        "recompute_modules",
        "never ends its backward pass with add_bias_linear. Drop 'mlp'",
        lambda c: _recomputes(c, "mlp") and c.add_bias_linear and "dense MLP" in c.parts,
    ),
    Refusal(
        _BALANCING,
        "needs whole, unpadded sequences on each rank if it is 'sinkhorn' or 'quantile_balancing'. "
        "Use neither TP nor CP, or 'aux_loss'",
        lambda c: (
            c.num_moe_experts
            and c.moe_router_load_balancing_type in _BY_SEQUENCE
            and _splits_sequences(c)
        ),
    ),
    Refusal(
        _BALANCING,
        "balances by quantiles, which fails unless a microbatch's tokens divide evenly among the "
        "experts. Set moe_router_quantile_balancing_estimation_scope='global_batch', from "
        "Megatron 0.21",
        lambda c: (
            c.num_moe_experts
            and c.moe_router_load_balancing_type == "quantile_balancing"
            and c.moe_router_quantile_balancing_estimation_scope != "global_batch"
        ),
    ),
    Refusal(
        "mlp_chunks_for_training",
        "counts the routers' losses once for each chunk. Give 1",
        lambda c: c.num_moe_experts and c.mlp_chunks_for_training > 1,
    ),
    Refusal(
        "recompute_num_layers",
        "must divide a chunk's layers under the uniform method, before Megatron 0.17. Give 1",
        lambda c: (
            MEGATRON < (0, 17)
            and (c.recompute_granularity, c.recompute_method) == ("full", "uniform")
            and any(count % c.recompute_num_layers for count in c.layers_in_blocks)
        ),
    ),
)

# Megatron's own training script does part of the work for the first row.
IN_TRAIN_STEP = (
    Refusal(
        "hybrid_context_parallel dynamic_context_parallel sequence_packing_scheduler "
        "overlap_moe_expert_parallel_comm delay_wgrad_compute defer_embedding_wgrad_compute "
        "qk_clip moe_paged_stash moe_expert_rank_capacity_factor moe_virtual_expert_load_balance",
        "needs work that train_step does not do. Leave it out",
    ),
    Refusal(
        "apply_rope_fusion",
        "drops rotary_interleaved on packed rows before Megatron 0.17, and YaRN's scale before "
        "0.20. Leave it out",
        lambda c: (
            not c.multi_latent_attention
            and (
                (c.rotary_interleaved and MEGATRON < (0, 17))
                or ((c.yarn_rotary_scaling_factor or 1) > 1 and MEGATRON < (0, 20))
            )
        ),
    ),
    Refusal(
        "tp_comm_overlap",
        "needs microbatches of one size with Transformer Engine's layers. Leave it out",
        lambda c: c.tensor_model_parallel_size > 1 and _has_engine_layers(c),
    ),
    Refusal(
        "num_microbatches_with_partial_activation_checkpoints",
        "is not supported by GPTModel under PP. Use recompute_granularity",
        lambda c: c.pipeline_model_parallel_size > 1,
        allowed=(None,),
    ),
    Refusal(
        "mtp_kl_loss_weight mtp_grad_scale_func",
        "changes a loss that train_step computes itself. Leave it out",
        lambda c: c.mtp_num_layers,
    ),
    Refusal(
        "dsa_indexer_loss_coeff",
        "adds a loss for sparse attention that train_step does not weigh. Give 0",
        lambda c: c.experimental_attention_variant in ("dsa", "dsv4_hybrid"),
    ),
)
