"""Hold a Hugging Face config to the model that was really built.

Shapes are checked as the weights are cut. Here are the settings that leave no trace in a shape.
"""

import functools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import attrs
import torch
from megatron.core.models.common.embeddings import RotaryEmbedding
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.utils import is_layer_window_attention

from pgkit.errors import ConfigError
from pgkit.families.extra import extra
from pgkit.families.fields import family_fields, read_architecture
from pgkit.families.settings import OwnLayers, Settings, read_settings
from pgkit.protocols import Model
from pgkit.upstream.megatron.converted import ACTIVATIONS, ConvertedConfig, Origin
from pgkit.upstream.megatron.language_models import CLASSES, LanguageModel
from pgkit.upstream.megatron.wrappers import chunks_of, unwrap

_PLAIN = ("normalization", "layernorm_epsilon")
_LATENT_ROTARY = (
    *("rope_type", "rotary_base", "rotary_scaling_factor", "original_max_position_embeddings"),
    *("beta_fast", "beta_slow", "mscale", "mscale_all_dim"),
)
_ROUTING = ("moe_router_topk", "moe_router_score_function", "moe_router_pre_softmax")
# For benchmarks: the model does not follow its routers.
_FORCED_ROUTING = {"moe_router_force_load_balancing": False, "moe_router_force_biased": None}
_NORM_HOLDERS = ("layernorm", "linear_qkv", "linear_fc1")  # Transformer Engine fuses norms in

# A setting's name, the model's value, and the value that the Hugging Face config implies.
Comparison = tuple[str, object, object]


def own_layers_of(config: object) -> OwnLayers:
    """A config holds no code: its family reads this from the Hugging Face config inside it."""
    origin = vars(config).get("origin") if isinstance(config, ConvertedConfig) else None
    return _own_layers(origin) if origin else OwnLayers()


@functools.lru_cache(maxsize=32)  # each step asks
def _own_layers(origin: Origin) -> OwnLayers:
    return read_settings(origin.config).own_layers


def config_as_built(
    model: Model, described: dict[str, object], *, with_head: bool = True
) -> dict[str, object]:
    """`described`, with the model's dropout; or an error if the two compute different things.

    Args:
        model: This rank's chunks.
        described: The Hugging Face config.
        with_head: False if the caller leaves out the output layer, whose tying then does not count.
    """
    # A user may have built what convert_config does not: another activation, or the routers' noise.
    settings = read_settings(described | {"hidden_act": "silu", "router_jitter_noise": 0})
    activation = family_fields(described).get("hidden_act")
    settings = attrs.evolve(settings, activation=activation)
    chunks = [unwrap(chunk) for chunk in chunks_of(model)]
    for chunk in chunks:
        of_gpt = _gpt(chunk, settings, with_head) if isinstance(chunk, CLASSES) else ()
        of_config = [*_transformer(chunk.config, settings), *_activation(chunk.config, activation)]
        refuse_differences([*of_config, *of_gpt])
    dropout = chunks[0].config.attention_dropout
    same = dropout == settings.training["attention_dropout"]
    return described if same else described | {"attention_dropout": dropout}


def refuse_further_tokens(model: Model, vocab: int) -> None:
    """Nothing shows whether rows beyond the config's vocabulary are padding, or added tokens."""
    chunk = unwrap(chunks_of(model)[0])
    if isinstance(chunk, CLASSES) and (own := _vocabulary(chunk)) > vocab:
        raise ConfigError(
            f"The model has vocab_size={own}, and its Hugging Face config has {vocab}. Pass "
            f"hf_config= with vocab_size={own} to keep the further tokens, or with {vocab} to "
            "drop them as padding."
        )


def require_same_weights(model: Model, described: dict[str, object]) -> None:
    """Refuse a model whose weights have the shapes that `described` gives, but another meaning."""
    shape = read_architecture(described)
    expected = {
        "num_attention_heads": shape.heads,
        "num_query_groups": shape.kv_heads,
        "kv_channels": shape.head_size,
        "layernorm_zero_centered_gamma": False,
        "rotary_interleaved": False,
    }
    for chunk in map(unwrap, chunks_of(model)):
        refuse_differences(compare(chunk.config, expected))


def refuse_differences(comparisons: Iterable[Comparison]) -> None:
    differing = {name: (own, implied) for name, own, implied in comparisons if own != implied}
    if differing:
        found = ", ".join(f"{name}={own!r}" for name, (own, _) in differing.items())
        wanted = ", ".join(f"{name}={implied!r}" for name, (_, implied) in differing.items())
        raise ConfigError(
            f"The model was built with {found}, and its Hugging Face config means {wanted}, so the "
            "export would be another model. Pass hf_config= with a config that describes the "
            "model, or build it with convert_config and gpt_model_kwargs as they are."
        )


def compare(holder: object, expected: Mapping[str, object]) -> Iterator[Comparison]:
    return ((name, getattr(holder, name, value), value) for name, value in expected.items())


def _transformer(config: TransformerConfig, settings: Settings) -> Iterator[Comparison]:
    yield from compare(config, {name: settings.model[name] for name in _PLAIN})
    departures = dict(settings.departures(vars(config)))
    if math.isclose(config.softmax_scale or 0, settings.architecture.head_size**-0.5):
        departures.pop("softmax_scale", None)  # the usual one, written out
    yield from compare(config, departures | settings.switches())
    own = own_layers_of(config).by_name()
    for name, value in settings.own_layers.by_name().items():
        yield name, own.get(name), value
    if config.multi_latent_attention:
        yield from compare(config, {n: v for n, v in settings.model.items() if n in _LATENT_ROTARY})
    if settings.architecture.experts:
        routing = {name: settings.model[name] for name in _ROUTING}
        yield from compare(config, routing | _FORCED_ROUTING)
    # Attention takes YaRN's scale from the config, whatever the model's rotary embedding is.
    yield from compare(config, settings.yarn or {"yarn_rotary_scaling_factor": 1})

    def windows(size: Any, skipped: object) -> list[tuple[int, ...] | None]:
        layers = range(1, min(settings.architecture.layers, config.num_layers) + 1)
        return [
            tuple(size) if is_layer_window_attention(size, skipped, n) else None for n in layers
        ]

    implied = {name: settings.model.get(name) for name in ("window_size", "window_attn_skip_freq")}
    if windows(config.window_size, config.window_attn_skip_freq) != windows(*implied.values()):
        yield from compare(config, implied)


def _activation(config: TransformerConfig, name: str) -> Iterator[Comparison]:
    implied = ACTIVATIONS.get(name) or extra("transformers.activations").ACT2FN[name]
    probe = torch.linspace(-4, 4, 33)
    own = config.activation_func
    if own is not implied and not torch.allclose(own(probe), implied(probe), rtol=0, atol=1e-5):
        yield "activation_func", config.activation_func, name


def _vocabulary(chunk: LanguageModel) -> int:
    return int(getattr(chunk.vocab_size, "unpadded", chunk.vocab_size))


def _gpt(chunk: LanguageModel, settings: Settings, with_head: bool) -> Iterator[Comparison]:
    gpt, vocab = settings.gpt, settings.architecture.vocab
    if _vocabulary(chunk) < vocab:
        yield "vocab_size", _vocabulary(chunk), vocab
    if with_head:
        tying = "share_embeddings_and_output_weights"
        yield tying, bool(getattr(chunk, tying)), gpt[tying]
    # A norm keeps the value that the config had when it was built.
    epsilon = settings.model["layernorm_epsilon"]
    # A family's own modules may have norms with another epsilon.
    holders = "input_layernorm" if settings.own_layers.adapt else _NORM_HOLDERS
    for name, module in chunk.decoder.named_modules():
        if name.endswith(holders) and getattr(module, "eps", epsilon) != epsilon:
            yield "layernorm_epsilon", module.eps, epsilon
    yield "position_embedding_type", chunk.position_embedding_type, gpt["position_embedding_type"]
    same = chunk.position_embedding_type == gpt["position_embedding_type"]
    if same and getattr(chunk, "rotary_pos_emb", None) is not None:
        yield from _rotary(chunk, settings)


def _rotary(chunk: LanguageModel, settings: Settings) -> Iterator[Comparison]:
    gpt, rotary = settings.gpt, chunk.rotary_pos_emb
    if settings.yarn:
        yield "rotary_base", rotary.rotary_base, gpt["rotary_base"]
        for name, value in settings.yarn.items():
            yield name, getattr(rotary, name.removeprefix("yarn_").removeprefix("rotary_")), value
        return
    linear = "seq_len_interpolation_factor"
    yield linear, getattr(rotary, linear) or 1, gpt.get(linear, 1)

    # The frequencies decide, since `GPTModel` does not keep all that they were made from.
    scaling = {name: gpt[name] for name in ("rope_scaling", "rope_scaling_factor") if name in gpt}
    implied = RotaryEmbedding(
        settings.architecture.head_size,
        rotary_percent=gpt.get("rotary_percent", 1.0),
        rotary_base=gpt["rotary_base"],
        use_cpu_initialization=True,
        cp_group=chunk.pg_collection.cp,
        **scaling,
    ).inv_freq
    own = rotary.inv_freq.cpu()
    if own.shape == implied.shape and torch.allclose(own, implied, rtol=1e-5, atol=0):
        return
    kept = [
        ("rotary_percent", chunk.rotary_percent, gpt.get("rotary_percent", 1.0)),
        ("rotary_base", chunk.rotary_base, gpt["rotary_base"]),
        ("rope_scaling", chunk.rotary_scaling, bool(scaling)),
    ]
    if any(found != wanted for _, found, wanted in kept):
        yield from kept
    elif scaling:  # the lowest frequency is divided by the whole factor
        factor = gpt["rope_scaling_factor"]
        yield "rope_scaling_factor", round(factor * float(implied[-1] / own[-1]), 6), factor
    else:
        yield "rotary_pos_emb.inv_freq", own.tolist(), implied.tolist()
