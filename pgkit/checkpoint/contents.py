"""What a model, or a user's sharded state dict, holds on this rank."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import attrs
import torch
from megatron.core.dist_checkpointing.mapping import (
    LocalNonpersistentObject,
    ShardedBase,
    ShardedObject,
    ShardedTensor,
)

from pgkit.checkpoint.metadata import MAX_DEPTH, metadata_with
from pgkit.checkpoint.storage.keys import OWN_PREFIX, item_key
from pgkit.collections import ProcessGroupCollection
from pgkit.errors import ConfigError
from pgkit.models.host import storage_address
from pgkit.models.lora import adapter_parameters, lora_of
from pgkit.models.parts import is_encoder
from pgkit.models.record import state_tensors
from pgkit.tensors import fsdp
from pgkit.tensors.marks import as_marked
from pgkit.tensors.model import declared_by, shards_in
from pgkit.tensors.shard import Shard
from pgkit.tensors.view import ModelView
from pgkit.tensors.vocabulary import Vocabularies
from pgkit.upstream.megatron.declarations import Declared, home_in_dict, homes_of_marked
from pgkit.upstream.megatron.dist_checkpoint import ignores_extra_state, is_engine_module
from pgkit.upstream.megatron.wrappers import chunks_of, is_model


@attrs.frozen(eq=False)
class Entry:
    """A value that is not a sharded tensor, and how to put a loaded one in its place.

    `path` is where an unsharded value lies in the dict; it is `None` for a `ShardedObject`.
    `of_engine` marks Transformer Engine's `_extra_state`, and `ignored` the placeholder that
    torch's layers have for it.
    """

    key: str
    value: object
    main: bool
    path: tuple[Any, ...] | None
    put: Callable[[object], None]
    of_engine: bool = False
    ignored: bool = False


@attrs.frozen(eq=False)
class Contents:
    """`modules` has each chunk with its sharded state dict. It is empty for a user's own dict.

    `added` has the keys that Megatron's own sharded state dict leaves out. `base` has the frozen
    shards that `without_base` took out.
    """

    shards: list[Shard]
    entries: list[Entry]
    modules: list[tuple[torch.nn.Module, dict[str, object]]]
    split_by_marks: set[str]
    added: set[str]
    base: list[Shard] = attrs.Factory(list)

    def without_base(self, model: Any) -> "Contents":
        """Without the frozen parameters of a LoRA model."""
        if not (self.modules and (lora_of(model) or is_encoder(self.modules[0][0]))):
            raise ConfigError(
                "A checkpoint with adapter_only=True is of a LoRA model, and this is none. Load "
                "the model with from_pretrained(lora=...)."
            )
        frozen = {
            p for module, _ in self.modules for p in module.parameters() if not p.requires_grad
        }
        frozen -= adapter_parameters(model)
        kept = [shard for shard in self.shards if shard.owner not in frozen]
        return attrs.evolve(self, shards=kept, base=[s for s in self.shards if s.owner in frozen])

    def undeclared(self) -> Iterator[tuple[int, str, torch.nn.Parameter]]:
        """The parameters that no sharded state dict lists, each with its chunk and name."""
        listed = {fsdp.identity(shard.owner) for shard in (*self.shards, *self.base)}
        listed |= {e.value.data_ptr() for e in self.entries if isinstance(e.value, torch.Tensor)}
        for number, (module, _) in enumerate(self.modules):
            listed |= {tensor.data_ptr() for tensor in state_tensors(module)}
            for name, parameter in module.named_parameters():
                if parameter.numel() and fsdp.identity(parameter) not in listed:
                    yield number, name, parameter

    def hand_to_modules(self) -> None:
        """Give modules what could not be loaded in place, such as `_extra_state`."""
        for module, state in self.modules:
            tensors = (*module.parameters(), *module.buffers())
            # What was declared in a DTensor's place has no memory, and so the address 0.
            own = {0 if fsdp.is_distributed(each) else storage_address(each) for each in tensors}
            values = {
                name: entry.data if isinstance(entry, ShardedBase) else entry
                for name, entry in state.items()
            }
            rest = {
                name: value
                for name, value in values.items()
                if not (isinstance(value, torch.Tensor) and storage_address(value) in own)
            }
            if any(value is not None for value in rest.values()):
                module.load_state_dict(rest, strict=False)


def view_of(model: Any, groups: ProcessGroupCollection) -> ModelView:
    """It has no chunks for a user's own dict, or for what `contents_of` will refuse."""
    return ModelView(chunks_of(model) if is_model(model) else [], groups)


def contents_of(
    model: Any,
    groups: ProcessGroupCollection,
    metadata: Mapping[str, object],
    stored_unsplit: Callable[[Shard], bool] = lambda _: False,
) -> Contents:
    """`stored_unsplit` picks the shards to leave as declared, whatever their marks say."""
    chunks: list[Any] = [] if isinstance(model, Mapping) else chunks_of(model)
    with fsdp.shown_whole(chunks) as own_part:
        contents = _declared_contents(model, groups, metadata, stored_unsplit)
    return attrs.evolve(contents, shards=list(map(own_part, contents.shards)))


def _declared_contents(
    model: Any,
    groups: ProcessGroupCollection,
    metadata: Mapping[str, object],
    stored_unsplit: Callable[[Shard], bool],
) -> Contents:
    modules: list[tuple[torch.nn.Module, dict[str, Any]]] = []
    declared = Declared()
    for chunk in () if isinstance(model, Mapping) else chunks_of(model):
        module, own = declared_by(chunk, groups, metadata_with(groups.dp_cp, metadata))
        modules.append((module, own.state))
        declared.added.update(own.added)
        declared.stages.update(own.stages)
    shards: list[Shard] = []
    entries: list[Entry] = []
    split: set[str] = set()
    for root, state in [(None, model)] if isinstance(model, Mapping) else modules:
        named = dict(root.named_modules(remove_duplicate=False)) if root is not None else {}
        homes = homes_of_marked(root) if root is not None else {}
        vocabularies = Vocabularies(root)
        for path, holder, value in _leaves(state, ()):
            if isinstance(value, ShardedObject):
                put = functools.partial(setattr, value, "data")
                owner = named.get(str(path[0]).rpartition(".")[0])
                kind = is_engine_module(owner), ignores_extra_state(owner)
                entry = Entry(value.unique_key, value.data, is_main(value), None, put, *kind)
                entries.append(entry)
            elif isinstance(value, ShardedBase):
                if isinstance(value, ShardedTensor) and value.data is None:
                    raise ConfigError(f"{value.key} has no data. Call its init_data() first.")
                for shard in map(vocabularies.describe, shards_in(value)):
                    if stage := declared.stages.get(id(value)):
                        shard = attrs.evolve(shard, stage=stage)
                    home = homes.get(id(shard.owner)) if modules else home_in_dict(path[-1], value)
                    parts = as_marked(shard, home, groups)
                    if parts[0].global_shape != shard.global_shape:
                        split.add(shard.key)
                    shards += [shard] if shard.key in split and stored_unsplit(shard) else parts
            elif not isinstance(value, LocalNonpersistentObject):
                key = item_key(f"pgkit.value.{list(path)!r}".replace("/", "%2F"))
                entries.append(Entry(key, value, True, path, _putter(holder, path[-1])))
    if taken := next((shard.key for shard in shards if shard.key.startswith(OWN_PREFIX)), None):
        raise ConfigError(f"The key {taken} starts with 'pgkit.', which is reserved. Rename it.")
    added = {entry.key for entry in declared.added.values()}
    return Contents(shards, entries, modules, split, added)


def is_main(sharded: ShardedBase | Shard) -> bool:
    replica = sharded.replica_id
    return not any(replica) if isinstance(replica, tuple | list) else not replica


def _leaves(
    holder: Any, path: tuple[object, ...]
) -> Iterator[tuple[tuple[object, ...], object, object]]:
    """Each value with its path and container. A container with nothing sharded is one value."""
    if len(path) >= MAX_DEPTH:
        raise ConfigError(f"The state dict is cyclic or nested over {MAX_DEPTH} deep. Flatten it.")
    for name, value in holder.items() if isinstance(holder, Mapping) else enumerate(holder):
        if fsdp.is_distributed(getattr(value, "data", value)):
            raise ConfigError(f"{name} is a DTensor. Pass the FSDP2 model, not its state dict.")
        nested = isinstance(value, Mapping | list | tuple)
        inner = list(_leaves(value, (*path, name))) if nested else []
        if any(isinstance(leaf, ShardedBase | LocalNonpersistentObject) for *_, leaf in inner):
            yield from inner
        else:
            yield (*path, name), holder, value


def _putter(holder: Any, name: object) -> Callable[[object], None]:
    def put(value: object) -> None:
        if isinstance(holder[name], torch.Tensor):
            holder[name].detach().copy_(value)
        else:
            holder[name] = value

    return put
