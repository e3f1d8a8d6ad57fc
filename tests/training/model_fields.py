"""What becomes of each field of Megatron's model configs. test_model_fields.py checks it.

A field is classified by being in a table here, or in test_model_refusals.py's.
"""

import torch
from megatron.core.activations import squared_relu
from megatron.core.fusions.fused_bias_geglu import quick_gelu

from tests.models import MOE

AUX = MOE | {"moe_aux_loss_coeff": 0.1}
FULL = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}


def _normal(std):
    return lambda tensor: torch.nn.init.normal_(tensor, 0, std)


# Models, each made by a series of changes. Every change must move the result, and the last model
# must give one rank's result on every layout. A change is left out where Megatron lacks a field.
SERIES = {
    "sizes": [
        {"num_layers": 4},
        {"hidden_size": 16},
        {"num_attention_heads": 4},
        {"num_query_groups": 1},  # fewer than TP ranks
        {"kv_channels": 8},
        {"ffn_hidden_size": 20},
        {"init_method_std": 0.2},
        {"embedding_init_method_std": 0.5},
        {"is_hybrid_model": True},
        {"hetereogenous_dist_checkpoint": True},  # weights are drawn by their keys, which change
        {"add_qkv_bias": True},
        {"qk_layernorm": True},
        {"layernorm_epsilon": 0.01},
        {"activation_func": quick_gelu},
        {"glu_linear_offset": 1.0},
        {"activation_func_clamp_value": 0.3},
    ],
    "attention": [
        {"normalization": "RMSNorm"},
        {"linear_attention_freq": 2},  # changes the keys too
        {"softmax_scale": 0.9},
        {"rotary_interleaved": True},
        {"no_rope_freq": 2},
        {"window_size": (3, 0)},
        {"window_attn_skip_freq": [0, 1]},
        {"attention_output_gate": True},
        {"qk_l2_norm": True},
        {"softmax_type": "learnable"},
        {"attn_logit_softcapping": 2.0},
        {"activation_func_tanh_clamp_scale": 0.5},
        {"activation_func_tanh_clamp_scale_linear": 0.3},
    ],
    "initial weights": [
        {"init_method": _normal(0.05)},
        {"output_layer_init_method": _normal(0.2)},
        {"embedding_init_method": _normal(0.3)},
        {"gated_linear_unit": False},
        {"activation_func": squared_relu},
        {"add_bias_linear": True},
        {"softmax_type": "off-by-one"},
    ],
    "mup": [
        {"use_mup": True},
        {"mup_base_hidden_size": 16},
        {"mup_embedding_mult": 2.0},
        {"mup_output_mult": 0.7},
        {"mup_base_head_dim": 2},
        {"mup_attn_scale_power": 0.5},
    ],
    "experts": [
        MOE,
        {"moe_aux_loss_coeff": 0.1},
        {"moe_z_loss_coeff": 0.1},
        {"moe_ffn_hidden_size": 16},
        {"moe_router_pre_softmax": True},
        {"moe_router_topk_scaling_factor": 2.5},
        {"moe_shared_expert_intermediate_size": 16},
        {"moe_shared_expert_gate": True},
        {"moe_router_load_balancing_type": "seq_aux_loss"},
        {"moe_router_load_balancing_type": ["aux_loss", "seq_aux_loss"]}
        | {"moe_aux_loss_coeff": [0.1, 0.2]},
        {"moe_layer_freq": [0, 1]},  # under PP, one stage has no experts
    ],
    "routers": [
        AUX | {"num_moe_experts": 8},
        {"moe_router_score_function": "sigmoid"},
        {"moe_router_num_groups": 2, "moe_router_group_topk": 1},
        {"moe_router_enable_expert_bias": True, "moe_router_bias_update_rate": 0.01},
        {"moe_router_bias_update_rate": 0.1},
        {"moe_router_topk": 1, "moe_router_num_groups": None, "moe_router_group_topk": None},
        {"moe_apply_probs_on_input": True},
    ],
    "dropped tokens": [
        AUX | {"moe_expert_capacity_factor": 0.5},
        {"moe_token_drop_policy": "position"},
    ],
    "sinkhorn": [MOE, {"moe_router_load_balancing_type": "sinkhorn"}],
    "quantiles": [
        MOE | {"moe_router_score_function": "sigmoid"},
        {"moe_router_load_balancing_type": "quantile_balancing"}
        | {"moe_router_quantile_balancing_estimation_scope": "global_batch"},
        {"moe_router_qb_num_bins": 4},
    ],
    "global balance": [AUX, {"moe_router_load_balancing_type": "global_aux_loss"}],
    "noise": [
        {"hidden_dropout": 0.1},
        {"attention_dropout": 0.1},
        AUX,
        {"moe_input_jitter_eps": 0.1},
        {"moe_router_force_load_balancing": True},
        {"moe_router_force_biased": 1.0},
    ],
    "rounding": [
        AUX | {"bias_activation_fusion": True},
        {"activation_func_fp8_input_store": True},
        {"bf16": True, "params_dtype": torch.bfloat16, "pipeline_dtype": torch.bfloat16},
        {"moe_router_dtype": "fp32"},
    ],
}
# These look at the tokens that one rank holds, or at those of all replicas, as in Megatron.
NEED_WHOLE_SEQUENCES = {"dropped tokens", "sinkhorn", "quantiles"}
NEED_ONE_REPLICA = {"global balance"}
# Random draws and rounding differ between layouts.
ON_ONE_RANK_ONLY = {"noise", "rounding"}

# A model, and settings that must leave its result alone on every layout.
NEUTRAL = {
    "fusions": (
        {"add_bias_linear": True},
        {
            "bias_activation_fusion": True,
            "bias_dropout_fusion": True,
            "masked_softmax_fusion": True,
            "apply_query_key_layer_scaling": True,
            "calculate_per_token_loss": True,
            "clone_scatter_output_in_embedding": False,
            "use_cpu_initialization": True,
            "deterministic_mode": True,
            "mlp_chunks_for_training": 2,
            "log_max_attention_logit": True,
            "deallocate_pipeline_outputs": True,
            "batch_p2p_sync": False,
            "cp_comm_type": "all_gather",
            "recompute_granularity": "selective",
            "recompute_modules": ["core_attn"],
        },
    ),
    "recompute": (
        {"sequence_parallel": False, "qk_layernorm": True},
        FULL | {"distribute_saved_activations": True, "batch_p2p_comm": False},
    ),
    "recomputed MLP": ({}, {"recompute_granularity": "selective", "recompute_modules": ["mlp"]}),
    "dispatch": (
        AUX | {"moe_shared_expert_intermediate_size": 16, "moe_z_loss_coeff": 0.1},
        {
            "moe_shared_expert_overlap": True,
            "variable_seq_lengths": True,
            "moe_expert_capacity_factor": 2.0,  # room for every token
            "moe_router_dtype": "fp64",
            "moe_grouped_gemm": True,
            "moe_enable_routing_replay": True,
            "moe_per_layer_logging": True,
            "moe_layer_recompute": True,
            "calculate_per_token_loss": True,
        },
    ),
}

# These are hints for other kernels, or details of a feature that is off or refused with torch's
# layers. A test changes the flags and numbers among them, and gets the same bits.
UNREAD = {
    "multi-token prediction": """
        mtp_loss_scaling_factor mtp_use_repeated_layer mtp_grad_scale_func mtp_detach_heads
        keep_mtp_in_bf16 mtp_ce_loss_weight mtp_kd_logit_temperature
        mtp_kd_loss_scale mtp_normalize_loss_by_main_tokens mtp_loss_early_backward
        moe_shortcut_disable_mtp mtp_hybrid_override_pattern""",
    "latent attention": """
        q_lora_rank kv_lora_rank qk_head_dim qk_pos_emb_head_dim v_head_dim rope_type
        rotary_base rotary_percent rotary_scaling_factor original_max_position_embeddings
        beta_fast beta_slow mscale mscale_all_dim cache_mla_latents mla_down_proj_fusion
        use_fused_mla_q_uproj use_fused_mla_kv_rope_quant attention_latent_norm_epsilon
        output_projection_groups output_projection_lora_rank mla_proj_use_quantization""",
    "other kinds of layer": """
        dsa_indexer_n_heads dsa_indexer_head_dim dsa_indexer_topk dsa_indexer_loss_coeff
        dsa_indexer_use_sparse_loss linear_conv_kernel_dim
        linear_key_head_dim linear_value_head_dim linear_num_key_heads linear_num_value_heads
        mrope_section mamba_state_dim mamba_head_dim mamba_num_groups mamba_num_heads
        use_mamba_mem_eff_path experimental_attention_variant_loss_scale_func
        dsa_indexer_topk_freq dsa_indexer_skip_topk_offset dsa_kernel_backend
        dsa_indexer_rope_interleaved dsa_indexer_rotate_activation dsa_indexer_scoring_relu
        dsa_indexer_k_norm_epsilon dsa_indexer_k_norm_fp32 mamba_training_ssm_states_dtype
        dsa_indexer_weights_proj_use_quantization dsa_indexer_weights_proj_output_dtype
        csa_window_size csa_compress_ratios csa_compress_rotary_base csa_dense_mode
        gdn_kernel_backend gdn_pre_gated_delta_rule_fusion gdn_gated_output_norm_fusion
        moe_shortcut_post_norm moe_shortcut_parallel moe_use_norm_before_up_proj linear_cp_mode
        linear_cp_layout mhc_num_residual_streams mhc_sinkhorn_iterations mhc_init_gating_factor
        use_fused_mhc mhc_fused_backend mhc_recompute_layer_num
        residual_stream_recompute_num_layers gdp_num_householder gdp_cutedsl_kernel
        gdp_num_chunk_states_to_recompute dsa_indexer_mode dsa_fwd_use_dense_attn
        dsa_reset_indexer_on_load dsa_indexer_qk_proj_use_quantization dsa_indexer_kpool
        dsa_indexer_kpool_use_quantization dsa_indexer_kpool_always_select_tail
        gdn_conv_pad_alignment mhc_norm_eps_inside_sqrt mhc_keep_mappings_in_fp32
        mhc_learned_output_contract mhc_recompute_attn_cuda_graph_split gdp_g_clamp_value
        mamba_kernel_backend""",
    "FP8, FP4 and Kitchen": """
        fp8_recipe fp8_param fp8_quantizer_factory fp8_margin fp8_interval fp8_amax_history_len
        fp8_amax_compute_algo fp8_wgrad fp8_dot_product_attention fp8_multi_head_attention
        tp_only_amax_red first_last_layers_bf16 num_layers_at_start_in_bf16
        num_layers_at_end_in_bf16 use_kitchen_attention kitchen_attention_backend fp4_recipe
        fp4_param fp4_quantizer_factory moe_router_padding_for_quantization
        moe_router_padding_for_fp8 fp8_output_proj inference_flashinfer_mxfp8_token_capacity
        cross_entropy_mxfp8_grad fp8_recipe_attrs fp4_recipe_attrs inference_moe_nvfp4_recipe""",
    "CUDA graphs": """
        cuda_graph_use_single_mempool cuda_graph_retain_backward_graph cuda_graph_warmup_steps
        external_cuda_graph cuda_graph_scope moe_pad_experts_for_cuda_graph_inference
        cuda_graph_modules inference_cuda_graph_scope delay_offload_until_cuda_graph
        cuda_graph_thd_max_packed_sequences cuda_graph_pair_hybrid_layers""",
    "offloading activations": """
        cpu_offloading_num_layers _cpu_offloading_context cpu_offloading_activations
        cpu_offloading_weights cpu_offloading_double_buffering offload_modules
        min_offloaded_tensor_size cpu_offloading_retain_pinned_cpu_buffers
        moe_paged_stash_page_size moe_paged_stash_buffer_size_factor_cuda
        moe_paged_stash_buffer_size_factor_cpu fine_grained_offloading_max_inflight_offloads
        delta_offload_bytes_across_pp_ranks activation_offload_fraction
        fine_grained_offloading_buffer_size_gib""",
    "inference": """
        flash_decode inference_rng_tracker inference_sampling_seed
        use_inference_optimized_layers inference_fuse_tp_communication mlp_chunks_for_prefill
        nccl_all_reduce_for_prefill inference_disable_triton_nvls_kernels
        inference_grouped_gemm_backend inference_moe_disable_fused_quant_kernels
        inference_moe_token_dispatcher_type batch_invariant_backend batch_invariant_collective
        batch_invariant_peer_tp_size moe_ep_invariant_combine moe_training_matches_inference
        inference_moe_router_backend""",
    "overlap of communication": """
        async_tensor_model_parallel_allreduce tp_comm_overlap tp_comm_bulk_wgrad
        tp_comm_bulk_dgrad tp_comm_overlap_ag tp_comm_overlap_rs tp_comm_overlap_rs_dgrad
        tp_comm_split_ag tp_comm_atomic_ag tp_comm_split_rs tp_comm_atomic_rs
        tp_comm_overlap_disable_qkv tp_comm_overlap_disable_fc1 tp_comm_bootstrap_backend
        ep_overlap_early_attn_memory_release wgrad_deferral_limit overlap_p2p_comm_warmup_flush
        symmetric_ar_type high_priority_a2a_comm_stream""",
    "dispatchers for GPUs": """
        moe_enable_deepep moe_flex_dispatcher_backend moe_deepep_num_sms moe_hybridep_num_sms
        moe_permute_fusion_into_hybridep moe_hybridep_num_blocks_permute
        moe_hybridep_num_blocks_unpermute moe_hybridep_num_sms_preprocessing
        moe_hybridep_pad_uneven_dispatch_inputs moe_flex_dispatcher_num_sms
        moe_ncclep_static_shape moe_ncclep_zero_copy moe_megakernel_backend_config
        moe_hybridep_routing_map_mode moe_dispatch_fwd_dtype moe_combine_bwd_dtype
        max_seq_length_per_sample""",
    "groups and schedules that a collection does not have": """
        pipeline_model_parallel_comm_backend hierarchical_context_parallel_sizes
        max_seqlen_per_dp_cp_rank tensor_parallel_num_sequence_shards pad_packed_seq_alignment
        gtp_remat_opt_in_modules gtp_remat_nccl_ub gtp_expert_remat_nccl_ub
        min_dynamic_context_parallel_size""",
    "kernels and tools": """
        moe_extended_tp use_te_rng_tracker barrier_with_L1_time qk_clip_alpha qk_clip_threshold
        test_mode init_model_with_meta_device attention_softmax_in_fp32
        disable_bf16_reduced_precision_matmul use_fused_weighted_squared_relu
        moe_use_legacy_grouped_gemm disable_parameter_transpose_cache config_logger_dir
        transformer_impl mup_width_mult fused_residual_rmsnorm use_transformer_engine_op_fuser
        use_grouped_gemm_for_dense_mlp moe_single_grouped_weight moe_single_grouped_bias
        flash_attention_version moe_shared_expert_glu_interleave_size
        moe_router_quantile_balancing_ema moe_router_skip_muon moe_use_grouped_tensor""",
}

# Tested in other files.
ELSEWHERE = {
    "test_parity.py": """tensor_model_parallel_size pipeline_model_parallel_size sequence_parallel
        virtual_pipeline_model_parallel_size context_parallel_size expert_model_parallel_size
        expert_tensor_parallel_size fp16""",
    "test_build.py": "perform_initialization",
    "test_configs.py": "timers",
}
