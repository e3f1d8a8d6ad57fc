"""Megatron's config, and `GPTModel`'s arguments, from a Hugging Face config."""

import argparse
import dataclasses
import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from megatron.core import ModelParallelConfig
from megatron.core.transformer import TransformerConfig
from torch.nn import functional

from pgkit._errors import ConfigError
from pgkit.collections import ProcessGroupCollection
from pgkit.collections._resolve import find_collection, resolve_collection
from pgkit.families.architecture import Architecture, check_layout, layers_per_chunk, padded_vocab
from pgkit.families.fields import config_dict
from pgkit.families.generation import generation_config_of
from pgkit.families.settings import read_settings
from pgkit.layout import Layout
from pgkit.mcore.padding import PaddedVocab
from pgkit.training._configs import parallel_sizes
from pgkit.training._settings import (
    DTYPE_ALIASES,
    as_dict,
    as_dtype,
    build,
    read_fields,
    with_precision,
)

_ALIASES = DTYPE_ALIASES | {"sequence_parallel_enabled": "sequence_parallel"}
_TANH_GELU = functools.partial(functional.gelu, approximate="tanh")
ACTIVATIONS: dict[str, Callable[..., torch.Tensor]] = {
    "silu": functional.silu,
    "swish": functional.silu,
    "gelu": functional.gelu,
    "gelu_pytorch_tanh": _TANH_GELU,
    "gelu_new": _TANH_GELU,
    "relu": functional.relu,
}
# Other departures from the model are the user's choice, and only an export refuses them.
_FIXED = (
    "softmax_scale",
    "apply_residual_connection_post_layernorm",
    "glu_linear_offset",
    "activation_func_clamp_value",
    "qk_l2_norm",
    "no_rope_freq",
    "moe_router_group_topk",
    "moe_router_topk_scaling_factor",
    "bias_activation_fusion",  # meant as a hint for speed, it would replace the exact GELU
)
_OWN_SPLIT = (
    "pipeline_model_parallel_layout",
    "num_layers_in_first_pipeline_stage",
    "num_layers_in_last_pipeline_stage",
    "account_for_embedding_in_pipeline_split",
    "account_for_loss_in_pipeline_split",
)


def convert_config(
    hf_config: Any, megatron_config: Any = None, *, groups: ProcessGroupCollection | None = None
) -> TransformerConfig:
    """The `TransformerConfig` of a Llama, Mistral, Qwen2, Qwen3, Mixtral or Qwen3-MoE model.

    Its parallel sizes are the collection's. Layers that do not divide by them are spread unevenly.

    Args:
        hf_config: A `transformers` config, a dict, or the path of a config.json or its folder.
            The generation config that lies beside it is kept for `save_pretrained`.
        megatron_config: A dict, DictConfig, namespace or `ModelParallelConfig`. `param_dtype`
            defaults to the model's own, or else fp32. `sequence_parallel_enabled` defaults to on
            for MoE models, and is off when TP is 1. Other keys are fields of `TransformerConfig`,
            such as `recompute_granularity`.
        groups: The collection that the model will be built on.

    Raises:
        ConfigError: A field has no equivalent in Megatron, or a setting contradicts the model or
            the layout. The message names it.
        LayoutError: The model cannot take the layout. The message gives the sizes that fit.
    """
    layout = resolve_collection(groups).layout
    source = config_dict(hf_config)
    settings = read_settings(source)
    model = settings.architecture
    check_layout(model, layout)

    given = with_precision(user_fields(megatron_config), declared_dtype(source) or torch.float32)
    if given.get("virtual_pipeline_model_parallel_size") == 1:
        given["virtual_pipeline_model_parallel_size"] = None
    of_model = settings.model | {"activation_func": ACTIVATIONS[settings.activation]}
    unchanged = of_model | {n: off for n, off in settings.departures(given) if n in _FIXED}
    for owner, fixed in ((repr(layout), parallel_sizes(layout)), ("the model", unchanged)):
        for name, value in fixed.items():
            if given.get(name, value) != value:
                raise ConfigError(
                    f"{name}={given[name]!r} contradicts {owner}, which has {value!r}. "
                    "Leave it out."
                )
    defaults = {"pipeline_dtype": given["params_dtype"], "sequence_parallel": bool(model.experts)}
    fields: dict[str, Any] = (
        settings.training | defaults | given | of_model | parallel_sizes(layout)
    )
    fields["sequence_parallel"] &= layout.tp > 1
    if not any(given.get(name) for name in _OWN_SPLIT):
        fields["pipeline_model_parallel_layout"] = _uneven_split(model, layout)
    # Megatron runs a lone expert at weight 1, but refuses to be asked: the router cannot learn.
    lone_expert = {"moe_router_pre_softmax": True} if model.experts_per_token == 1 else {}
    config: TransformerConfig = build(TransformerConfig, fields | lone_expert)
    vars(config).update(
        {name: fields[name] for name in lone_expert} | settings.yarn,
        absent_biases=settings.absent_biases,
        hf_config=source,
        hf_generation_config=generation_config_of(hf_config),
    )
    return config


def gpt_model_kwargs(
    hf_config: Any, *, groups: ProcessGroupCollection | None = None
) -> dict[str, Any]:
    """The vocabulary, context length, tying and rotary settings, as arguments of `GPTModel`.

    The vocabulary is padded to a multiple of TP. In a model built by `get_model`, or inside
    `groups.activate()`, the padding has probability 0, so the loss does not depend on it.

    Args:
        hf_config: A `transformers` config, a dict, or the path of a config.json.
        groups: Gives TP. Without any collection, TP is taken to be 1.

    Raises:
        ConfigError: A field has no equivalent in Megatron. The message names it.
    """
    settings, found = read_settings(hf_config), find_collection(groups)
    real = settings.architecture.vocab
    padded = padded_vocab(settings.architecture, found.layout.tp if found else 1)
    return {"vocab_size": real if padded == real else PaddedVocab.of(padded, real), **settings.gpt}


def declared_dtype(hf_config: dict[str, Any]) -> torch.dtype | None:
    """transformers 4 called it `torch_dtype`."""
    names = (name for name in ("dtype", "torch_dtype") if hf_config.get(name) not in (None, "auto"))
    return next((as_dtype(name, hf_config[name]) for name in names), None)


def user_fields(megatron_config: Any) -> dict[str, Any]:
    """What the user set, under the field names of `TransformerConfig`."""
    if megatron_config is None:
        return {}
    if isinstance(megatron_config, TransformerConfig):  # a ModelParallelConfig, but with more
        raise ConfigError(
            "megatron_config is a TransformerConfig, which describes a model of its own. "
            "Pass a dict of the fields to set."
        )
    if isinstance(megatron_config, ModelParallelConfig):
        held = vars(megatron_config)
        fields = dataclasses.fields(ModelParallelConfig)
        chosen = {field.name for field in fields if held[field.name] != field.default}
        # Megatron derives these two from sizes that may have been left at 1.
        chosen -= {"expert_tensor_parallel_size", "microbatch_group_size_per_vp_stage"}
        chosen |= set() if held["bf16"] or held["fp16"] else {"params_dtype"}
        return {name: held[name] for name in chosen}
    if isinstance(megatron_config, argparse.Namespace | types.SimpleNamespace):
        megatron_config = vars(megatron_config)
    return read_fields(TransformerConfig, as_dict(megatron_config, "megatron_config"), _ALIASES)


def _uneven_split(model: Architecture, layout: Layout) -> list[list[str]] | None:
    counts = layers_per_chunk(model, layout)
    if min(counts) == max(counts):
        return None
    chunks = [["decoder"] * count for count in counts]
    return [["embedding", *chunks[0]], *chunks[1:-1], [*chunks[-1], "loss"]]
