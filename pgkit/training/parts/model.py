"""`MultimodalModel`."""

import weakref
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

from pgkit.collections import ProcessGroupCollection
from pgkit.collections.backends import real_backend
from pgkit.collections.collection import close_collection, members_of, state_of
from pgkit.collections.collective import Collective
from pgkit.collections.members import Members
from pgkit.collections.modules import ModuleGroups
from pgkit.collections.resolve import collection_to_tell, resolve_collection, set_collection
from pgkit.errors import ConfigError
from pgkit.layout import Layout
from pgkit.models.parts import LANGUAGE, EncoderChunk, Groups, ModelPart, members_of_all
from pgkit.protocols import Chunk, Model
from pgkit.training.build import wrap_model
from pgkit.training.model_settings import setting_that_skips_hooks
from pgkit.training.parts import refusals
from pgkit.training.parts.encoder import Encoder, Encoding, read_encoder
from pgkit.training.parts.feeding import FedModel
from pgkit.training.parts.packing import note_media
from pgkit.training.parts.together import from_each, from_language
from pgkit.training.parts.wrapping import wrap_encoders
from pgkit.upstream.megatron.decoder import require_decoder
from pgkit.upstream.megatron.wrappers import chunks_of, is_ddp, unwrap

_MAKE = "make a MultimodalModel"
# By the members of a language model's collection: those made for its encoders, by their names.
_made_for = weakref.WeakKeyDictionary[Members, dict[str, ProcessGroupCollection]]()


class MultimodalModel(FedModel):
    """A language model and its encoders, each on a layout of its own. All their ranks make it.

    It goes where a list of chunks does: to `get_optimizer`, `train_step`, checkpoints, offloading
    and `Resharder`. All of its ranks make those calls. A rank that is not the language model's
    passes no microbatches. A function that cannot take it says so.

    Each encoder moves to its collection's device, keeps its dtype, and gets its first rank's
    weights. It is put in DDP now if the language model is, or else by `wrap_model`. Freeze its
    parameters before that.

    Args:
        language: The chunks from `get_model`, or `None` on a rank that is not theirs.
        encoders: By the names of their modules.
        groups: A `ModuleGroups` with `"language"` and those names. An encoder's layout has only
            DP. Given the language model's collection, the encoders run on all of its ranks.

    Raises:
        ConfigError: On every rank, if any has a bad argument or they disagree.
    """

    def __init__(
        self,
        language: Model | None,
        encoders: Mapping[str, Encoder],
        *,
        groups: Groups | None = None,
    ) -> None:
        given = groups
        if not isinstance(groups, ModuleGroups):
            groups = collection_to_tell(groups, language)
        members = members_of_all(groups)
        collective = Collective(members)
        with collective.checking(_MAKE):
            encodings = _read_encoders(encoders)
            first = _language_part(language, groups, given, encodings)
            modules = {name: encoders[name].module for name in encodings}
            refusals.refuse_shared_parameters(first.chunks, modules)
        terms = {"encoders": {name: each.terms for name, each in encodings.items()}}
        collective.require_same(list(from_each(members, terms).values()))
        parts = [first, *(_encoder_part(name, groups) for name in encodings)]
        super().__init__(groups, {part.name: part for part in parts}, encodings)
        with collective.checking(_MAKE):
            for part in (part for part in self.own if part is not first):
                part.chunks = [_chunk_of(part, modules[part.name])]
        refusals.require_alike(self)
        own = (is_ddp(first.chunks[0]), first.groups.rng.initial_seed) if first.groups else None
        in_ddp, seed = from_language(self, own)
        for part in (part for part in self.own if part is not first):
            _start_replicas(part, seed)
        if in_ddp:
            wrap_encoders(self, wrap_model)
        note_media(groups, self.media)

    @property
    def language(self) -> list[Any] | None:
        """The language model's chunks, or `None` on a rank that is not theirs."""
        return self.parts[LANGUAGE].chunks or None

    @property
    def encoders(self) -> dict[str, Any]:
        """Each encoder's module, or `None` on a rank that is not its own."""
        return {name: self.module_of(name) for name in self.encodings}


def _read_encoders(encoders: object) -> dict[str, Encoding]:
    if not isinstance(encoders, Mapping) or not encoders:
        raise ConfigError(f"encoders={encoders!r:.80}. Give a dict: {{'vision': Encoder(...)}}.")
    for name in encoders:
        if not isinstance(name, str) or not name.isidentifier() or name == LANGUAGE:
            raise ConfigError(f"{name!r} cannot name an encoder. Give a word such as 'vision'.")
    encodings = {name: read_encoder(name, encoders[name]) for name in sorted(encoders)}
    tokens = Counter(media.token_id for each in encodings.values() for media in each.media)
    if shared := [token for token, count in tokens.items() if count > 1]:
        raise ConfigError(f"Several Media have token_id={shared[0]}. Give each its own.")
    return encodings


def _language_part(
    language: Model | None, groups: Groups, given: Any, encodings: Mapping[str, Encoding]
) -> ModelPart:
    if isinstance(groups, ModuleGroups):
        _check_modules(groups, encodings)
        own, layout = groups[LANGUAGE], groups.layouts[LANGUAGE]
        given = own
    else:
        own, layout = groups, groups.layout
    if (own is None) != (language is None):
        raise ConfigError(
            f"The language model is on {layout!r}. Pass its chunks on those ranks, and None on "
            "every other."
        )
    if language is None:
        return ModelPart(LANGUAGE, layout, None, [])
    resolve_collection(given, language)
    chunks = chunks_of(language)
    _check_language(unwrap(chunks[0]), encodings)
    return ModelPart(LANGUAGE, layout, own, chunks)


def _check_modules(groups: ModuleGroups, encodings: Mapping[str, Encoding]) -> None:
    if set(groups) != {LANGUAGE, *encodings}:
        raise ConfigError(
            f"The groups have the modules {list(groups)}, and the model has the parts "
            f"{sorted([LANGUAGE, *encodings])}. Give them the same names."
        )
    for name in encodings:
        layout = groups.layouts[name]
        if layout.dp != layout.world_size or layout.ep > 1 or layout.expt_tp > 1:
            raise ConfigError(
                f"The encoder {name!r} is on {layout!r}, but each of its ranks holds all of it. "
                "Give it a layout with no tp, pp, cp or ep."
            )


def _check_language(chunk: Chunk, encodings: Mapping[str, Encoding]) -> None:
    require_decoder(chunk)
    if getattr(chunk, "position_embedding_type", None) == "learned_absolute":
        raise ConfigError(
            "With position_embedding_type='learned_absolute', an encoder's rows would have no "
            "positions. Use 'rope'."
        )
    if setting := setting_that_skips_hooks(chunk.config):
        raise ConfigError(f"With {setting}, an encoder's rows would not reach the model. Unset it.")
    graphs = getattr(chunk.config, "cuda_graph_impl", "none")
    for name, encoding in encodings.items():
        if encoding.after_layers and graphs != "none":
            raise ConfigError(f"cuda_graph_impl={graphs!r} would skip after_layers. Unset it.")
        if max(encoding.after_layers, default=0) >= (count := chunk.config.num_layers):
            raise ConfigError(
                f"The encoder {name!r} has after_layers={encoding.after_layers}, and the language "
                f"model has {count} layers. Give 0 to {count - 1}."
            )


def _encoder_part(name: str, groups: Groups) -> ModelPart:
    if isinstance(groups, ModuleGroups):
        return ModelPart(name, groups.layouts[name], groups[name], [])
    members = members_of(groups)
    made = _made_for.setdefault(members, {})
    if name not in made:
        made[name] = ProcessGroupCollection.create(
            Layout(ranks=members.ranks),
            backend=real_backend([members.group()]),
            timeout=members.timeout,
            device=groups.device,
        )
        state_of(groups).closers.append(lambda abort: close_collection(made[name], abort=abort))
    return ModelPart(name, made[name].layout, made[name], [])


def _chunk_of(part: ModelPart, module: object) -> Any:
    if not isinstance(module, torch.nn.Module):
        raise ConfigError(
            f"The module of the encoder {part.name!r} is a {type(module).__name__}. Pass an "
            f"nn.Module on every rank of {part.layout!r}."
        )
    if any(hasattr(parameter, "main_grad") for parameter in module.parameters()):
        raise ConfigError(f"The encoder {part.name!r} is in DDP already. Pass a new module.")
    refusals.require_values(part.name, module)
    refusals.refuse_batch_statistics(part.name, module)
    chunk = EncoderChunk(part.name, module.to(part.collection.device), part.collection)
    set_collection(chunk, part.collection)
    return chunk


def _start_replicas(part: ModelPart, seed: int) -> None:
    """With streams of its own, the encoder's dropout leaves the language model's ranks in step."""
    groups, (chunk,) = part.collection, part.chunks
    if not groups.rng.seeded:
        groups.rng.seed(seed + 1, vary_across_replicas=True)
    for tensor in (*chunk.parameters(), *chunk.buffers()) if groups.dp.size() > 1 else ():
        dense = tensor.detach().contiguous()
        dist.broadcast(dense, group=groups.dp, group_src=0)
        tensor.detach().copy_(dense)
