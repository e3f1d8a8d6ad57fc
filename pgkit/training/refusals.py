"""Refuse a model's settings by name, on every member, before any step."""

from collections.abc import Iterable

from megatron.core.transformer import TransformerConfig

from pgkit.collections import ProcessGroupCollection
from pgkit.collections.collection import members_of
from pgkit.collections.collective import Collective, gather
from pgkit.errors import ConfigError
from pgkit.protocols import Chunk, Config
from pgkit.training import model_settings
from pgkit.training.block_spec import own_layers_of
from pgkit.upstream.megatron.wrappers import unwrap


def check_config(config: Config, groups: ProcessGroupCollection) -> None:
    if isinstance(config, TransformerConfig):
        _raise_first(config, model_settings.refused_by_config(config, groups.device))


def check_model(chunks: list[Chunk], groups: ProcessGroupCollection, *, training: bool) -> None:
    """All members call it, since the layer that a setting asks for may be on one stage alone."""
    chunks = [unwrap(chunk) for chunk in chunks]
    own = set().union(*map(model_settings.parts_of, chunks))
    parts: set[str] = set().union(*gather(own, members_of(groups).group()).values())
    if "TransformerLayer" not in parts:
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
                _raise_first(config, model_settings.refused_by_model(config, parts))
                if training:
                    _raise_first(config, model_settings.refused_in_training(config, parts))
                    _raise_first(config, model_settings.refused_for_chunk(chunk))


def check_steppable(chunk: Chunk) -> None:
    """It looks at this rank alone."""
    if isinstance(chunk.config, TransformerConfig):
        _raise_first(chunk.config, model_settings.refused_by_train_step(chunk))


def _raise_first(config: Config, refusals: Iterable[tuple[str, str]]) -> None:
    for field, reason in refusals:
        raise ConfigError(f"{field}={getattr(config, field)!r} {reason}.")
