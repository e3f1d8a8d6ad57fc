"""A setting that a model would ignore, or fail on, is refused by name on every rank."""

import dataclasses
import re

import pytest
import torch
import torch.distributed as dist
from megatron.core.fusions.fused_bias_geglu import quick_gelu
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.enums import AttnBackend

from pgkit import ConfigError, Layout, ProcessGroupCollection
from pgkit.testing import run_ranks
from pgkit.training import build as build_module
from pgkit.training import get_model, get_optimizer, gpt_layer_spec, train_step, wrap_model
from pgkit.training import refusals as refusals_module
from pgkit.upstream.bindings import Bindings
from tests.models import BF16, MOE, VOCAB, build, global_batch, provider, tiny_config, train
from tests.training.model_fields import FULL

FIELDS = {field.name for field in dataclasses.fields(TransformerConfig)}
SHARED = MOE | {"moe_shared_expert_intermediate_size": 16}
FUSED = {"bias_activation_fusion": True}
CLAMPED = {"activation_func": quick_gelu, "activation_func_clamp_value": 1.0}
FUSED_LOSS = {"cross_entropy_loss_fusion": True}
CAPACITY = MOE | {"moe_expert_capacity_factor": 1.0}
BALANCING = "moe_router_load_balancing_type"


def switched_on(names, model):
    return [(name, True, model) for name in names.split()]


# (field, value, the rest of the model). The value is set past TransformerConfig's own checks,
# which depend on the version and on what is installed.
ON_ANY_LAYOUT = [
    *switched_on(
        """apply_residual_connection_post_layernorm apply_rope_fusion cpu_offloading
        fine_grained_activation_offloading gradient_accumulation_fusion use_te_activation_func
        fused_single_qkv_rope batch_invariant_mode hybrid_context_parallel qk_clip use_kitchen
        dynamic_context_parallel delay_wgrad_compute defer_embedding_wgrad_compute
        layernorm_zero_centered_gamma persist_layer_norm memory_efficient_layer_norm
        multi_latent_attention enable_mhc_connections heterogeneous_block_specs mtp_hsm
        freeze_base_model_for_mtp""",
        {},
    ),
    *switched_on(
        """moe_router_fusion moe_router_aux_loss_fusion moe_permute_fusion moe_token_dropping
        moe_apply_probs_on_input overlap_moe_expert_parallel_comm moe_shortcut_connection
        overlap_dispatch_backward_with_experts_wgrad moe_paged_stash
        moe_virtual_expert_load_balance""",
        MOE,
    ),
    ("experimental_attention_variant", "gated_delta_net", {}),
    ("mtp_num_layers", 1, {}),
    ("mtp_kl_loss_weight", 1.0, {}),
    ("fp8", "hybrid", {}),
    ("fp4", "e2m1", {}),
    ("rmsnorm_impl", "liger", {}),
    ("fp32_residual_connection", True, BF16),
    ("enable_autocast", True, {"autocast_dtype": torch.bfloat16}),
    ("cross_entropy_fusion_impl", "te", FUSED_LOSS),
    ("cross_entropy_fusion_impl", "liger", FUSED_LOSS),
    ("cuda_graph_impl", "local", {}),
    ("enable_cuda_graph", True, {"enable_cuda_graph": True}),
    ("attention_backend", AttnBackend.flash, {}),  # after a model with another
    ("sequence_packing_scheduler", "dp_balanced", {}),
    ("tensor_parallel_num_weight_shards", 2, {"gtp_weight_remat_size": 2}),
    ("expert_tensor_parallel_num_weight_shards", 2, MOE | {"expert_gtp_weight_remat_size": 2}),
    ("normalization", "rmsnorm", {}),
    ("softmax_type", "sink", {}),
    ("layernorm_epsilon", "1e-5", {}),
    ("qk_layernorm", "false", {}),
    ("mup_embedding_mult", 2.0, {}),
    ("glu_linear_offset", 1.0, {"gated_linear_unit": False}),
    ("bias_activation_fusion", True, {"activation_func": quick_gelu}),
    ("bias_activation_fusion", True, MOE | {"add_bias_linear": True}),
    ("bias_activation_fusion", True, MOE | CLAMPED | {"add_bias_linear": True}),
    ("activation_func_clamp_value", 1.0, FUSED | {"activation_func": torch.nn.functional.gelu}),
    ("recompute_modules", ["mlp"], {"recompute_granularity": "selective", "add_bias_linear": True}),
    ("add_bias_linear", True, SHARED),
    ("use_grouped_gemm_for_shared_expert", True, SHARED),
    ("moe_latent_size", 16, MOE),
    ("moe_router_topk", 5, MOE),
    ("moe_router_topk_limited_devices", 3, MOE),
    ("moe_router_num_groups", 2, MOE),
    ("moe_router_score_function", "tanh", MOE),
    ("moe_router_dtype", "float32", MOE),
    ("moe_token_dispatcher_type", "flex", MOE),
    ("moe_token_drop_policy", "random", CAPACITY),
    ("moe_expert_capacity_factor", 4.0, CAPACITY | {"moe_pad_expert_input_to_capacity": True}),
    ("moe_expert_rank_capacity_factor", 1.0, MOE),
    ("moe_megakernel_backend", "mok", MOE),
    ("moe_mlp_glu_interleave_size", 4, MOE),
    ("moe_num_hash_layers", 1, MOE | {"hash_moe_vocab_size": VOCAB}),
    ("mlp_chunks_for_training", 2, MOE),
    ("moe_aux_loss_coeff", [0.1], MOE),
    ("moe_aux_loss_coeff", 0.1, MOE | {BALANCING: "sinkhorn"}),
    (BALANCING, "aux-loss", MOE),
    (BALANCING, ["aux_loss", "sinkhorn"], MOE),
    (BALANCING, ("aux_loss", "seq_aux_loss"), MOE),
    (BALANCING, "quantile_balancing", MOE),
]
REFUSED = {
    Layout(pp=2): [
        *ON_ANY_LAYOUT,
        *switched_on("use_ring_exchange_p2p mtp_standalone overlap_p2p_comm", {}),
        ("pipeline_dtype", torch.float32, BF16),
        ("num_microbatches_with_partial_activation_checkpoints", 1, {}),
    ],
    Layout(pp=2, vpp=2): [
        ("overlap_p2p_comm", True, {"num_layers": 4}),
        ("microbatch_group_size_per_vp_stage", 1, {"num_layers": 4}),
    ],
    Layout(tp=2): [(BALANCING, "sinkhorn", MOE)],
    Layout(cp=2): [(BALANCING, "sinkhorn", MOE), ("attention_cp_layout", "contiguous", {})],
}
REFUSED_FIELDS = {field for cases in REFUSED.values() for field, _, _ in cases} | {
    *("gtp_weight_remat_size", "expert_gtp_weight_remat_size", "hash_moe_vocab_size"),
    *("wide_residual", "quant_recipe"),  # their values are objects: see the test of them
}


def step(model):
    return train_step(model, get_optimizer(model, {"lr": 1e-3}), global_batch(0)[:2])


def error_of(provide, groups, then=lambda model: None):
    try:
        then(get_model(provide, groups=groups))
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return "accepted"


def not_refused(layout):
    missed = []
    with ProcessGroupCollection.create(layout, timeout=60) as groups:
        build(groups)
        for field, value, rest in REFUSED[layout]:
            if {field, *rest} <= FIELDS:
                # The experts are on the last stage alone, and the tied first one must not wait.
                last = {"moe_layer_freq": [0, 1]} if "num_moe_experts" in rest else {}
                config = tiny_config(layout, **{"num_layers": 2} | rest | last)
                vars(config).update({name: rest[name] for name in rest if "gtp" in name})
                setattr(config, field, value)
                error = error_of(provider(config, tied=True), groups, step)
                if not re.match(rf"ConfigError: .*\b{field}\b", error):
                    missed.append((field, value, error))
    return missed


@pytest.mark.newest
@pytest.mark.parametrize("layout", REFUSED, ids=str)
def test_settings_are_refused_by_name_on_every_rank(layout):
    assert run_ranks(not_refused, 2, layout, timeout=300) == [[], []]


def with_spec(config, spec_of, **options):
    def provide(pre_process, post_process, pg_collection):
        ends = {"pre_process": pre_process, "post_process": post_process}
        spec = spec_of()
        return GPTModel(config, spec, VOCAB, 64, pg_collection=pg_collection, **ends, **options)

    return provide


@pytest.mark.newest
@pytest.mark.ranks(2)
def test_a_spec_of_the_users_own_is_judged_by_what_it_built():
    stock = gpt_layer_specs.get_gpt_layer_local_spec
    with ProcessGroupCollection.create(Layout(pp=2), timeout=60) as groups:
        cases = {
            "num_moe_experts": 4,
            "qk_layernorm": True,
            "qk_l2_norm": True,
            "multi_latent_attention": True,
            "experimental_attention_variant": "gated_delta_net",
            "window_size": (-1, 0),
        }
        for field, value in cases.items():
            config = tiny_config(groups.layout, **MOE if field == "num_moe_experts" else {})
            setattr(config, field, value)
            error = error_of(with_spec(config, stock), groups)
            # Some versions build these two for any spec whose config asks.
            built = field.startswith("qk_") and error == "accepted"
            if built:
                (model,) = get_model(with_spec(config, stock), wrap_with_ddp=False, groups=groups)
                assert "Norm" in type(model.decoder.layers[0].self_attention.q_layernorm).__name__
            else:
                assert error.startswith(f"ConfigError: {field}="), error


class OwnExperts(torch.nn.Linear):
    def __init__(self, config, **unused):
        super().__init__(config.hidden_size, config.hidden_size * config.num_moe_experts)

    def forward(self, hidden, **unused):
        return super().forward(hidden).unflatten(-1, (-1, hidden.size(-1))).mean(-2), None


@pytest.mark.ranks(1)
def test_a_layer_of_the_users_own_may_read_a_setting_itself():
    with ProcessGroupCollection.create(Layout()) as groups:
        config = tiny_config(Layout(), **MOE)
        spec = gpt_layer_spec(config, groups=groups)
        for layer in spec.layer_specs:
            layer.submodules.mlp = OwnExperts
        assert step(get_model(with_spec(config, lambda: spec), groups=groups)).grad_norm > 0


@pytest.mark.newest
@pytest.mark.ranks(1)
def test_settings_that_are_objects_are_refused_too():
    from megatron.core.quantization.quant_config import RecipeConfig

    values = {"quant_recipe": RecipeConfig([], {})}
    if "wide_residual" in FIELDS:
        from megatron.core.transformer.wide_residual_config import WideResidualConfig

        values["wide_residual"] = WideResidualConfig(2)
    with ProcessGroupCollection.create(Layout()) as groups:
        for field, value in values.items():
            with pytest.raises(ConfigError, match=field):
                build(groups, **{field: value})


def stage_that_cannot_be_built(groups):
    spec = gpt_layer_specs.get_gpt_layer_local_spec
    config = tiny_config(groups.layout)

    def spec_of():
        if groups.pp.rank() == 1:
            raise ConfigError("No layers for this stage.")
        return spec()

    return with_spec(config, spec_of, share_embeddings_and_output_weights=True)


@pytest.mark.newest
@pytest.mark.patches
@pytest.mark.ranks(2)
def test_a_refusal_on_one_stage_reaches_a_stage_that_is_tied_to_it():
    with ProcessGroupCollection.create(Layout(pp=2), timeout=60) as groups:
        error = error_of(stage_that_cannot_be_built(groups), groups)
        assert re.fullmatch(
            "ConfigError: (Rank 1 failed to build a model: )?No layers for this stage.", error
        )

        # Megatron's constructor still makes the call that would have waited.
        calls, all_reduce = [], dist.all_reduce

        def noted(*args, group=None):
            if group is None:  # pgkit's votes give theirs by position
                return all_reduce(*args)
            return calls.append(group)

        with (
            Bindings((build_module, {"stages_built_apart": Bindings})),
            Bindings((dist, {"all_reduce": noted})),
        ):
            tied = provider(tiny_config(groups.layout), tied=True)
            get_model(tied, wrap_with_ddp=False, groups=groups)
        assert calls == [groups.embd]


@pytest.mark.ranks(2)
def test_what_only_training_cannot_take_is_refused_by_wrap_model():
    with ProcessGroupCollection.create(Layout(cp=2)) as groups:
        config = tiny_config(groups.layout, **MOE | {BALANCING: "sinkhorn"})
        model = get_model(provider(config), wrap_with_ddp=False, groups=groups)
        with pytest.raises(ConfigError, match="'sinkhorn' needs whole"):
            wrap_model(model)


def outcome(groups, settings):
    try:
        return train(*build(groups, **settings), groups, [0], lambda _: global_batch(0)[:1])
    except ConfigError:
        return "refused"
    except (IndexError, NameError):
        return "failed"


@pytest.mark.newest
@pytest.mark.patches
@pytest.mark.ranks(1)
def test_what_some_versions_get_wrong_is_refused_in_just_those():
    clamp = SHARED | {"activation_func_clamp_value": 0.2}
    cases = [
        ({"num_layers": 4}, FULL | {"recompute_num_layers": 3}),
        ({}, {"recompute_granularity": "selective", "recompute_modules": ["layernorm"]}),
        (clamp, FUSED),
        (clamp, {"moe_shared_expert_overlap": True}),
    ]
    with ProcessGroupCollection.create(Layout()) as groups:
        for model, neutral in cases:
            with Bindings((refusals_module, {"_raise_first": lambda config, refusals: None})):
                expected, found = outcome(groups, model), outcome(groups, model | neutral)
            right = found != "failed" and found[0] == pytest.approx(expected[0], rel=1e-5)
            assert outcome(groups, model | neutral) == (found if right else "refused"), neutral
