"""`gpt_layer_spec` honours a setting, or refuses it by name."""

import contextlib
import dataclasses
from pathlib import Path
from unittest import mock

import pytest
import torch
from megatron.core import utils
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.enums import AttnBackend, AttnMaskType
from packaging.version import Version

from pgkit import ConfigError, Layout, ProcessGroupCollection
from pgkit.families.settings import OwnLayers
from pgkit.models.layers.attention import TorchAttention
from pgkit.models.layers.engine_attention import engine_attention, why_no_backend
from pgkit.models.layers.engine_versions import LEAST_VERSIONS
from pgkit.training import gpt_layer_spec, unwrap_model
from pgkit.training.engine_defaults import with_engine_defaults
from pgkit.upstream.megatron.versions import has_transformer_engine
from tests.engine.on_ranks import model_of, steps, trainable
from tests.models import BF16, MOE, tiny_config

pytestmark = pytest.mark.newest
create = ProcessGroupCollection.create
FIELDS = {field.name for field in dataclasses.fields(TransformerConfig)}
SOFTCAP = {"attn_logit_softcapping": 0.5} if "attn_logit_softcapping" in FIELDS else {}


def config_with(layout, **settings):
    """Set afterwards, since for some the config's own checks ask for packages or more settings."""
    config = tiny_config(layout, kv_channels=8, **MOE)
    vars(config).update(settings)
    return config


@pytest.mark.ranks(1)
def test_what_it_cannot_build_is_refused_by_name():
    refused = {
        "experimental_attention_variant": "gated_delta_net",
        "heterogeneous_block_specs": True,
        "enable_mhc_connections": True,
        "moe_shortcut_connection": True,
        "qk_clip": True,
        "use_kitchen": True,
        "moe_layer_freq": 0,
        "window_attn_skip_freq": [1],
    }
    with create(Layout()) as groups:
        for name in refused.keys() & FIELDS:
            config = config_with(groups.layout, **{name: refused[name]})
            with pytest.raises(ConfigError, match=f"{name}="):
                gpt_layer_spec(config, groups=groups, layers="torch")
        with pytest.raises(ConfigError, match="moe_layer_freq"):
            gpt_layer_spec(config_with(groups.layout, moe_layer_freq=[1] * 5), groups=groups)
        config = tiny_config(groups.layout)
        with pytest.raises(ConfigError, match="Did you mean 'transformer_engine'"):
            gpt_layer_spec(config, groups=groups, layers="transformer-engine")
        if not has_transformer_engine():
            with pytest.raises(ConfigError, match=r"is not installed|inside replace_mpu\(\)"):
                gpt_layer_spec(config, groups=groups, layers="transformer_engine")


@pytest.mark.ranks(1)
def test_qk_l2_norm_reaches_the_layers():
    with create(Layout()) as groups:
        model = unwrap_model(model_of(groups, layers="torch", qk_l2_norm=True)[0])
        attention = model.decoder.layers[0].self_attention
        for norm in (attention.q_layernorm, attention.k_layernorm):
            with groups.activate():
                normed = norm(torch.full((4,), 3.0))
            torch.testing.assert_close(normed, torch.ones(4))


@pytest.mark.ranks(1)
def test_settings_that_need_the_scores_equal_megatrons_own():
    cases = (
        {"softmax_type": "off-by-one"},
        {"softmax_type": "learnable", "window_size": (2, 0), "window_attn_skip_freq": 2},
        {"apply_query_key_layer_scaling": True, "log_max_attention_logit": True} | SOFTCAP,
        SOFTCAP,
    )
    with create(Layout(), backend="gloo") as groups, groups.activate():
        groups.rng.seed(1)
        query, key, value = (torch.randn(6, 2, heads, 4) for heads in (8, 4, 4))

        def attend(kind, **settings):
            torch.manual_seed(0)  # for the learnable offset
            config = tiny_config(Layout(), **settings)
            module = kind(config, 3, AttnMaskType.causal, "self", pg_collection=groups)
            return module, module(query, key, value, None)

        for settings in cases:
            ours, stock = (attend(k, **settings)[1] for k in (TorchAttention, DotProductAttention))
            torch.testing.assert_close(ours, stock)
        unbounded = attend(TorchAttention, window_size=(-1, 0))[1]
        torch.testing.assert_close(unbounded, attend(DotProductAttention)[1])

        logging, _ = attend(TorchAttention, log_max_attention_logit=True)
        scores = torch.einsum("qbhd,kbhd->hbqk", query, key.repeat_interleave(2, 2)) / 2
        torch.testing.assert_close(logging.current_max_attn_logits, scores.tril().amax((1, 2, 3)))


@pytest.mark.ranks(2)
def test_they_hold_under_context_parallelism():
    results = []
    for layout in (Layout(2), Layout(2, cp=2)):
        with create(layout) as groups:
            job = trainable(groups, layers="torch", softmax_type="learnable", **SOFTCAP)
            results.append(torch.tensor(steps(job, groups, [0, 1])))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    ("cp", "settings", "reason"),
    [
        (1, {}, None),
        (2, BF16, None),
        (2, {"enable_autocast": True}, None),
        (2, {}, "context_parallel_size=2 and fp32"),
        (2, BF16 | {"kv_channels": 4}, "context_parallel_size=2 and kv_channels=4"),
        (1, {"attention_backend": AttnBackend.flash}, "attention_backend=flash and fp32"),
        (1, BF16 | {"attention_backend": AttnBackend.local}, "attention_backend=local"),
        (
            2,
            BF16 | {"softmax_type": "learnable", "attn_logit_softcapping": 5},
            "context_parallel_size=2 and softmax_type='learnable' and attn_logit_softcapping=5",
        ),
    ],
)
def test_settings_that_leave_the_engine_no_attention(cp, settings, reason):
    assert why_no_backend(config_with(Layout(cp=cp), **settings)) == reason


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"cp_comm_type": "ring"}, "'ring' is unknown"),
        ({"cp_comm_type": "a2a+p2p"}, "hierarchical"),
        ({"cp_comm_type": "a2a", "num_query_groups": 1}, "1 key-value heads .* cp_comm_type='p2p'"),
        (
            {"cp_comm_type": ["a2a"] * 3 + ["p2p"], "window_size": (3, 0), "num_layers": 4},
            "window_size",
        ),
    ],
)
def test_exchanges_that_the_engine_cannot_make(settings, message):
    with installed("2.21.0"), pytest.raises(ConfigError, match=message):
        engine_attention(config_with(Layout(cp=2), **settings), groups=None)


@contextlib.contextmanager
def installed(version):
    with mock.patch.object(utils, "get_te_version", return_value=Version(version)):
        yield


WINDOW = {"window_size": (3, 0)}
LATENT = {"multi_latent_attention": True, "qk_head_dim": 4, "qk_pos_emb_head_dim": 4}
LATENT |= {"v_head_dim": 16}


@pytest.mark.parametrize(
    ("cp", "settings", "older", "least"),
    [
        (2, WINDOW, "2.9.0", "2.10"),
        (2, WINDOW | {"num_query_groups": 1}, "2.17.1", "2.18"),
        (1, {"softmax_type": "learnable"}, "2.11.0", "2.12"),
        (2, LATENT, "2.4.0", "2.5"),
    ],
)
def test_an_older_engine_has_no_attention_for(cp, settings, older, least):
    config = config_with(Layout(cp=cp), **BF16, **settings)
    with installed(older):
        assert f"Engine {least} or later, and {older} is installed" in why_no_backend(config)
    with installed(f"{least}.0+abc"):
        assert why_no_backend(config) is None


def test_sinks_have_no_exchange_for_heads_that_cp_does_not_divide():
    config = config_with(Layout(cp=2), **BF16, softmax_type="learnable", num_query_groups=1)
    with installed("2.21.0"):
        assert "'a2a' cannot run 1 key-value heads" in why_no_backend(config)


def test_an_exchange_that_was_asked_for_is_refused_with_its_version():
    config = config_with(Layout(cp=2), **BF16, cp_comm_type="all_gather")
    with installed("2.17.1"), pytest.raises(ConfigError, match=r"'all_gather' needs .* 2\.18 or"):
        engine_attention(config, groups=None)


GROUPED, PERMUTE = "moe_grouped_gemm", "moe_permute_fusion"
ROPE, SWIGLU = "apply_rope_fusion", "bias_activation_fusion"


@pytest.mark.parametrize(
    ("version", "given", "off"),
    [
        ("2.1", {}, set()),
        ("2.0", {}, {PERMUTE}),
        ("1.11", {}, {PERMUTE, ROPE}),
        ("2.21", {GROUPED: False, ROPE: False}, {GROUPED, ROPE}),
        ("2.21", {"num_moe_experts": None, "add_bias_linear": True}, {GROUPED, PERMUTE}),
        ("2.21", {"activation_func": torch.nn.functional.gelu}, {SWIGLU}),
        ("2.21", {"use_te_activation_func": True, "batch_invariant_mode": True}, {SWIGLU, PERMUTE}),
        ("2.21", {"transformer_impl": "local"}, {GROUPED, PERMUTE, ROPE, SWIGLU}),
    ],
)
def test_a_default_steps_aside(version, given, off):
    fields = {"num_moe_experts": 4, "activation_func": torch.nn.functional.silu} | given
    with installed(version):
        found = with_engine_defaults(fields, OwnLayers())
    assert {name for name in (GROUPED, PERMUTE, ROPE, SWIGLU) if not found.get(name)} == off


def test_a_fusion_that_was_asked_for_is_refused_with_its_version():
    with installed("2.0"), pytest.raises(ConfigError, match=rf"{PERMUTE} needs .* 2\.1 or later"):
        with_engine_defaults({PERMUTE: True}, OwnLayers())


def test_the_docs_state_each_least_version():
    page = (Path(__file__).parents[2] / "docs/transformer-engine.md").read_text().replace("`", "")
    for choice, version in LEAST_VERSIONS.items():
        assert f"| {choice} | {version} |" in page
