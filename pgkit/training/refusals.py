"""Refuse a model's settings by name, on every member, before any step."""

import dataclasses
import typing

from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.transformer_block import TransformerBlock, get_num_layers_to_build

from pgkit.collections import ProcessGroupCollection
from pgkit.collections.collection import members_of
from pgkit.collections.collective import Collective, gather
from pgkit.emulation.engine.supply import engine_runs_on
from pgkit.errors import ConfigError
from pgkit.families.built import own_layers_of
from pgkit.models.layers.engine_versions import FUSIONS, require_versions
from pgkit.protocols import Chunk, Config
from pgkit.refusals import SettingsView, refuse
from pgkit.training import refused_model
from pgkit.training.model_settings import parts_of
from pgkit.upstream.megatron.language_models import LanguageModel
from pgkit.upstream.megatron.wrappers import unwrap

_SPLITS = (
    "pipeline_model_parallel_layout",
    "account_for_embedding_in_pipeline_split",
    "account_for_loss_in_pipeline_split",
)


def check_config(config: Config, groups: ProcessGroupCollection) -> None:
    """What no layers could run. Every stage can tell these before it builds anything."""
    if not isinstance(config, TransformerConfig):
        return
    _check_spelling(config)
    on_gpu = groups.device.type == "cuda"
    settings = SettingsView(config, on_gpu=on_gpu, has_kernels=engine_runs_on(groups.device))
    refuse(refused_model.ANY_MODEL, settings)
    if settings.has_kernels:
        require_versions(name for name in FUSIONS if getattr(config, name))
    if config.pipeline_model_parallel_size > 1:
        refuse(refused_model.IN_A_PIPELINE, settings)
    if config.num_moe_experts:
        refuse(refused_model.WITH_EXPERTS, settings)


def check_hybrid_config(config: Config) -> None:
    refuse(refused_model.IN_A_HYBRID, SettingsView(config))


def check_hybrid_chunk(model: LanguageModel) -> None:
    """What shows only once Megatron has read the pattern."""
    config, layers = model.config, model.decoder.layers
    if getattr(model, "mtp_pattern", None) or config.mtp_num_layers:
        raise ConfigError(
            "Multi-token prediction is not supported in a hybrid model. Leave '/' and what "
            "follows it out of hybrid_layer_pattern."
        )
    pattern = getattr(model, "hybrid_layer_pattern", None) or ""
    if pattern and len(pattern.replace("|", "")) != config.num_layers:
        raise ConfigError(
            f"hybrid_layer_pattern={pattern!r} does not have num_layers={config.num_layers} "
            "layers. Make them agree."
        )
    place = (model.vp_stage, model.pg_collection.pp.rank())
    for name in (name for name in _SPLITS if getattr(config, name)):
        if len(layers) != get_num_layers_to_build(config, *place):
            raise ConfigError(
                f"{name} is ignored by a hybrid model. Leave it out, and end each stage with '|' "
                "in hybrid_layer_pattern."
            )


def check_model(chunks: list[Chunk], groups: ProcessGroupCollection, *, training: bool) -> None:
    """All members call it, since the layer that a setting asks for may be on one stage alone."""
    chunks = [unwrap(chunk) for chunk in chunks]
    own = set().union(*map(parts_of, chunks))
    parts: set[str] = set().union(*gather(own, members_of(groups).group()).values())
    if not parts & {"TransformerLayer", "MambaLayer"}:
        return  # a module of the user's own reads its config as it likes
    with Collective.of(groups).checking("check a model's settings"):
        for chunk in chunks:
            config = getattr(chunk, "config", None)
            if isinstance(config, TransformerConfig):
                check_config(config, groups)
                if own_layers_of(config) and "AdaptedLayer" not in parts:
                    raise ConfigError(
                        "The model's family computes what Megatron's own layers cannot. Build it "
                        "with the spec that gpt_layer_spec gives."
                    )
                blocks = (each for each in chunk.modules() if isinstance(each, TransformerBlock))
                counts = [len(block.layers) for block in blocks]
                settings = SettingsView(config, parts=parts, layers_in_blocks=counts)
                refuse(refused_model.BY_THE_LAYERS, settings)
                if training:
                    refuse(refused_model.IN_TRAINING, settings)


def check_kernels(chunk: Chunk, groups: ProcessGroupCollection) -> None:
    """A model may outlive the `replace_mpu()` block that supplied its kernels."""
    config = getattr(chunk, "config", None)
    if not isinstance(config, TransformerConfig) or groups.device.type == "cuda":
        return
    rows = refused_model.needing_kernels(with_experts=bool(config.num_moe_experts))
    refuse(rows, SettingsView(config, has_kernels=engine_runs_on(groups.device)))


def check_steppable(chunk: Chunk) -> None:
    """What a training loop of the user's own may still do rightly. It looks at this rank alone."""
    if isinstance(config := chunk.config, TransformerConfig):
        parts = parts_of(chunk) if config.tp_comm_overlap else set()
        refuse(refused_model.IN_TRAIN_STEP, SettingsView(config, parts=parts))


def _check_spelling(config: TransformerConfig) -> None:
    """Megatron takes a string for a number or a flag, and some misspelled choices, in silence."""
    choices_in_use = {
        "cross_entropy_fusion_impl": config.cross_entropy_loss_fusion,
        "moe_router_score_function": config.num_moe_experts,
        "moe_router_dtype": config.num_moe_experts,
        "moe_token_dispatcher_type": config.num_moe_experts,
        "moe_token_drop_policy": config.num_moe_experts and config.moe_expert_capacity_factor,
    }
    for field in dataclasses.fields(config):
        value, fault = getattr(config, field.name, None), None
        kinds = [k for k in typing.get_args(field.type) or [field.type] if k is not type(None)]
        literals = [k for k in (field.type, *kinds) if typing.get_origin(k) is typing.Literal]
        choices = [choice for literal in literals for choice in typing.get_args(literal)]
        if isinstance(value, str) and kinds in ([int], [float]):
            fault = "is a string. Give a number"
        elif isinstance(value, str) and kinds == [bool] and value.lower() not in ("true", "1", ""):
            fault = "is a string, which Megatron takes as true. Give True or False"
        elif choices_in_use.get(field.name) and choices and value not in (None, *choices):
            fault = f"is not a choice in this Megatron. Give one of {tuple(choices)}"
        if fault:
            raise ConfigError(f"{field.name}={value!r} {fault}.")
