"""Megatron's config, and `GPTModel`'s arguments, from a Hugging Face config."""

from typing import Any

import torch
from megatron.core.transformer import TransformerConfig

from pgkit.arguments import as_count
from pgkit.collections import ProcessGroupCollection
from pgkit.collections.resolve import find_collection, resolve_collection
from pgkit.errors import ConfigError
from pgkit.families.architecture import Architecture, check_layout, layers_per_chunk, padded_vocab
from pgkit.families.fields import config_dict
from pgkit.families.hub import generation_config_of
from pgkit.families.limits import MAX_PREDICTIONS
from pgkit.families.refused import IN_A_CONVERSION
from pgkit.families.registry import FAMILIES
from pgkit.families.settings import read_settings
from pgkit.layout import Layout
from pgkit.training.config_reading import (
    build,
    declared_dtype,
    parallel_sizes,
    user_fields,
    with_precision,
)
from pgkit.training.engine_defaults import with_engine_defaults
from pgkit.upstream.megatron.converted import (
    ACTIVATIONS,
    ConfigWithAbsentBiases,
    ConvertedConfig,
    ConvertedLatentConfig,
    Origin,
)
from pgkit.upstream.megatron.padding import PaddedVocab
from pgkit.upstream.megatron.versions import has_transformer_engine

_OWN_SPLIT = (
    "pipeline_model_parallel_layout",
    "num_layers_in_first_pipeline_stage",
    "num_layers_in_last_pipeline_stage",
    "account_for_embedding_in_pipeline_split",
    "account_for_loss_in_pipeline_split",
)


def convert_config(
    hf_config: object,
    megatron_config: object = None,
    *,
    groups: ProcessGroupCollection | None = None,
) -> TransformerConfig:
    """The `TransformerConfig` of a Hugging Face model of a family that pgkit knows.

    Its parallel sizes are the collection's. Layers that do not divide by them are spread unevenly.
    On a GPU with Transformer Engine, grouped experts and the fusions that fit the model are on.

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
            the layout. The message names it. Or the hub fails to give the generation config.
        LayoutError: The model cannot take the layout. The message gives the sizes that fit.
    """
    groups = resolve_collection(groups)
    layout = groups.layout
    source = config_dict(hf_config)
    settings = read_settings(source)
    model = settings.architecture
    check_layout(model, layout)

    given = with_precision(user_fields(megatron_config), declared_dtype(source) or torch.float32)
    if given.get("virtual_pipeline_model_parallel_size") == 1:
        given["virtual_pipeline_model_parallel_size"] = None
    of_model = settings.model | {"activation_func": ACTIVATIONS[settings.activation]}
    unchanged = of_model | dict(settings.departures(given, IN_A_CONVERSION))
    for owner, fixed in ((repr(layout), parallel_sizes(layout)), ("the model", unchanged)):
        for name, value in fixed.items():
            if given.get(name, value) != value:
                raise ConfigError(
                    f"{name}={given[name]!r} contradicts {owner}, which has {value!r}. "
                    "Leave it out."
                )
    latent = bool(settings.model.get("multi_latent_attention"))
    needs_split = latent or bool(model.experts)
    defaults = {"pipeline_dtype": given["params_dtype"], "sequence_parallel": needs_split}
    fields: dict[str, Any] = (
        settings.training | defaults | given | of_model | parallel_sizes(layout)
    )
    fields["sequence_parallel"] &= layout.tp > 1
    if groups.device.type == "cuda" and has_transformer_engine():
        fields = with_engine_defaults(fields, settings.own_layers)
    predictions = as_count("mtp_num_layers", given.get("mtp_num_layers") or 0, 0, MAX_PREDICTIONS)
    if not any(given.get(name) for name in _OWN_SPLIT):
        fields["pipeline_model_parallel_layout"] = _uneven_split(model, layout, predictions)
    fields["origin"] = Origin(
        config=source,
        generation_config=generation_config_of(hf_config),
        yarn=settings.yarn,
        float32=settings.float32,
        pad_token=FAMILIES[model.family].defaults.get("pad_token_id"),
    )
    if settings.absent_biases:
        return build(ConfigWithAbsentBiases, fields | {"absent_biases": settings.absent_biases})
    return build(ConvertedLatentConfig if latent else ConvertedConfig, fields)


def gpt_model_kwargs(
    hf_config: object, *, groups: ProcessGroupCollection | None = None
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


def _uneven_split(model: Architecture, layout: Layout, predictions: int) -> list[list[str]] | None:
    counts = layers_per_chunk(model, layout)
    if min(counts) == max(counts):
        return None
    chunks = [["decoder"] * count for count in counts]
    return [["embedding", *chunks[0]], *chunks[1:-1], [*chunks[-1], *["mtp"] * predictions, "loss"]]
