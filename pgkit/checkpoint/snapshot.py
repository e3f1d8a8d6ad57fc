"""Everything that one rank has to save, gathered before anything is written."""

import copy
import functools
import itertools
from collections.abc import Mapping
from typing import Any, cast

import attrs
import torch

from pgkit.checkpoint.contents import Entry, contents_of, is_main, view_of
from pgkit.checkpoint.fingerprint import fingerprint
from pgkit.checkpoint.left_out import Parts, sketch_left_out
from pgkit.checkpoint.metadata import cleaned
from pgkit.checkpoint.origin import stored_origin
from pgkit.checkpoint.plan import Candidate
from pgkit.checkpoint.replicas import Samples, sample_parameters, undeclared_parameters
from pgkit.checkpoint.rng import rng_item, rng_object
from pgkit.checkpoint.stock.way_back import Link, chain_links
from pgkit.checkpoint.storage.keys import (
    ADAPTER_ITEM,
    EXTRA_PREFIX,
    LORA_ITEM,
    MARK_ITEM,
    ORIGIN_ITEM,
    REVISION_ITEM,
    SCHEDULER_ITEM,
    SPLIT_ITEM,
    item_key,
)
from pgkit.checkpoint.storage.pickles import encode, encode_loadable
from pgkit.checkpoint.storage.record import FORMAT_VERSION, checksum
from pgkit.checkpoint.storage.writer import Part
from pgkit.checkpoint.vocabulary import real_rows
from pgkit.collections import ProcessGroupCollection
from pgkit.errors import ConfigError
from pgkit.models.host import HOST
from pgkit.models.lora import lora_of
from pgkit.models.pinned import host_bytes
from pgkit.protocols import Model
from pgkit.tensors.box import Box
from pgkit.tensors.fsdp import is_distributed
from pgkit.tensors.shard import Shard
from pgkit.upstream.torch.copies import Copies

_ALIGNMENT = 64
_ORIGIN = ("seed", "seeded", "vary_across_replicas", "device")


@attrs.define
class Snapshot:
    """`candidates` describes `parts`, one for one. Objects are bytes already; tensors are live."""

    metadata: dict[str, object]
    parts: list[Part] = attrs.Factory(list)
    candidates: list[Candidate] = attrs.Factory(list)
    settings: dict[str, object] | None = None
    links: list[Link] = attrs.Factory(list)
    rng_origin: dict[str, object] = attrs.Factory(dict)
    extra_key: str | None = None
    samples: Samples = attrs.Factory(dict)
    undeclared: list[str] = attrs.Factory(list)
    real_rows: dict[str, int | None] = attrs.Factory(dict)
    left_out: Parts = attrs.Factory(dict)

    def add_shard(self, shard: Shard, *, exclusive: bool) -> None:
        tensor = shard.tensor
        if tensor.is_meta:
            raise ConfigError(f"{shard.key} is on the meta device. Give it values before saving.")
        self.parts.append(shard)
        described = (shard.key, shard.global_shape, str(tensor.dtype), shard.box, tensor.nbytes)
        place = (shard.stacked_axes, shard.stage)
        self.candidates.append(Candidate(*described, is_main(shard), exclusive, *place))

    def add_object(
        self,
        key: str,
        data: bytes,
        *,
        kind: str = "an object",
        main: bool = True,
        exclusive: bool = False,
    ) -> None:
        """The options are those of a `Candidate`."""
        self.parts.append((key, data))
        self.candidates.append(Candidate(key, (), kind, Box((), ()), len(data), main, exclusive))

    def move_to_host(self) -> None:
        """Copy the tensors of which this rank is the main replica, and keep only those."""
        kept = [index for index, candidate in enumerate(self.candidates) if candidate.main]
        self.parts, self.candidates = (
            [self.parts[i] for i in kept],
            [self.candidates[i] for i in kept],
        )
        shards = {i: part for i, part in enumerate(self.parts) if isinstance(part, Shard)}
        sizes = (-(-shard.tensor.nbytes // _ALIGNMENT) * _ALIGNMENT for shard in shards.values())
        starts = list(itertools.accumulate(sizes, initial=0))
        devices = [shard.tensor.device for shard in shards.values() if not shard.tensor.is_cpu]
        memory = host_bytes(starts[-1] + _ALIGNMENT, devices[0] if devices else HOST)
        copies = Copies()
        for (index, shard), start in zip(shards.items(), starts, strict=False):
            live = shard.tensor
            held = memory[start : start + live.nbytes].view(live.dtype).view(live.shape)
            self.parts[index] = attrs.evolve(shard, tensor=copies.copy(held, live), owner=held)
        copies.wait()


def take_snapshot(
    model: object,
    optimizer: Any,
    scheduler: Any,
    extra: object,
    metadata: object,
    groups: ProcessGroupCollection,
    adapter_only: bool,
) -> Snapshot:
    if metadata is not None and not isinstance(metadata, Mapping):
        raise ConfigError(f"metadata is a {type(metadata).__name__}. Give a dict.")
    snapshot = Snapshot(copy.deepcopy(cleaned(metadata or {}, "metadata")))  # with its tensors
    encode_loadable(snapshot.metadata, "metadata")
    contents = contents_of(model, groups, metadata or {})
    snapshot.undeclared = undeclared_parameters(contents)
    if contents.modules and (lora := lora_of(cast(Model, model))):
        snapshot.add_object(LORA_ITEM, encode([lora.scaling]))
    if contents.modules and (origin := stored_origin(cast(Model, model))):
        snapshot.add_object(ORIGIN_ITEM, origin)
    if adapter_only:
        contents = contents.without_base(model)
        snapshot.add_object(ADAPTER_ITEM, encode([True]))
    snapshot.real_rows = real_rows(contents.shards)
    snapshot.left_out = sketch_left_out(contents, groups.layout)
    for shard in contents.shards:
        snapshot.add_shard(shard, exclusive=not is_distributed(shard.owner))
    if groups.layout.world_size > 1:
        snapshot.samples = sample_parameters(contents.shards)
    if contents.split_by_marks:
        snapshot.add_object(SPLIT_ITEM, encode([True]))
    for entry in contents.entries:
        _add_entry(snapshot, entry)
    if optimizer is not None:
        state, snapshot.settings = view_of(model, groups).read_optimizer(optimizer, contents.shards)
        for shard in state:
            snapshot.add_shard(shard, exclusive=False)
        snapshot.links = chain_links(optimizer)
    if scheduler is not None:
        data = encode_loadable([scheduler.state_dict()], "The scheduler's state")
        snapshot.add_object(SCHEDULER_ITEM, data)
    if extra is not None:
        data = encode_loadable([cleaned(extra, "extra")], "extra")
        snapshot.extra_key = item_key(f"{EXTRA_PREFIX}{checksum(data)}")
        snapshot.add_object(snapshot.extra_key, data)
    rng = rng_object(groups)
    snapshot.rng_origin = {name: rng.data["streams"][name] for name in _ORIGIN}
    snapshot.add_object(rng_item(groups), encode([rng.data]))
    snapshot.add_object(MARK_ITEM, encode([FORMAT_VERSION]))
    snapshot.add_object(REVISION_ITEM, encode([1]))
    return snapshot


def _add_entry(snapshot: Snapshot, entry: Entry) -> None:
    value = cleaned(entry.value, entry.key)
    if isinstance(value, torch.Tensor):
        value = value.detach().to("cpu", copy=True)  # a view would bring its whole storage
    data = _nothing() if value is None else encode_loadable([value], entry.key)
    if entry.path is None:
        snapshot.add_object(entry.key, data, main=entry.main, exclusive=value is not None)
    else:
        snapshot.add_object(entry.key, data, kind=f"a value with checksum {fingerprint(value)}")


@functools.cache
def _nothing() -> bytes:
    """Most modules' `_extra_state`."""
    return encode([None])
