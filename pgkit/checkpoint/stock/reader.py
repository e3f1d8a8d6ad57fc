"""Read a checkpoint of stock Megatron as if pgkit had saved its optimizer and schedule."""

import functools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from torch.distributed.checkpoint import ChunkStorageMetadata, TensorStorageMetadata
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    MetadataIndex,
    TensorProperties,
)

from pgkit.checkpoint.contents import Contents
from pgkit.checkpoint.stock import folders
from pgkit.checkpoint.stock.buckets import fitting_pieces
from pgkit.checkpoint.stock.pieces import StatePiece, pieces_by_weight
from pgkit.checkpoint.stock.schedule import SCHEDULE_KEYS, in_unit_of
from pgkit.checkpoint.stock.settings import (
    groups_without_match,
    saved_groups,
    settings_from,
    values_named,
)
from pgkit.checkpoint.storage.errors import CheckpointError
from pgkit.checkpoint.storage.keys import OPTIMIZER_ITEM, SCHEDULER_ITEM
from pgkit.checkpoint.storage.reader import CheckingReader, Read
from pgkit.layout import Layout
from pgkit.tensors.aliases import canonical_key, match_keys
from pgkit.tensors.box import Box
from pgkit.tensors.index import BoxIndex
from pgkit.tensors.optimizer import MASTER_PREFIX
from pgkit.tensors.shard import Shard

_IN_BUCKETS, _GATHERED = "dp_reshardable", "fully_reshardable"
_FROM_BUCKETS = {_IN_BUCKETS, _GATHERED}
_FORMATS = {*_FROM_BUCKETS, "fully_sharded_model_space"}
_OF_OPTIMIZER = re.compile(r"(?:chained_\d+\.)*optimizer\.(?:state|distributed)\.")
_SETTINGS_ITEM = re.compile(
    r"(?:chained_(\d+)\.)?optimizer\.distributed\.dp_group_idx_\d+\.(optimizer|grad_scaler)/.+"
)
_SIZES = ("tensor", "pipeline", "virtual_pipeline", "expert")
_PROBES = 8
_CONVERT = (
    "convert it by running Megatron's script with --load, --ckpt-convert-format torch_dist, "
    "--ckpt-convert-save FOLDER and --dist-ckpt-optim-fully-reshardable"
)
_AFRESH = "To take its weights and start the optimizer afresh, pass weights_only=True."


class StockReader(CheckingReader):
    """Until `add_optimizer`, it shows the tensors as they are stored.

    Attributes:
        pretrained: The Hugging Face files that have the weights, if this checkpoint has none.
    """

    def __init__(self, folder: Path, allow: Sequence[object] = ()) -> None:
        super().__init__(folder, allow)
        self._weights = {k: v for k, v in self.tensors.items() if not _OF_OPTIMIZER.match(k)}
        self.pretrained = None if self._weights else folders.pretrained_folder(folder)
        self._objects: dict[str, object] = {}
        self._pieces: dict[MetadataIndex, StatePiece] = {}
        self._own: dict[str, list[Shard]] = defaultdict(list)
        self._index = functools.cache(lambda key: BoxIndex(self.chunks(key)))
        self._weight_chunk = functools.lru_cache(2)(self.read_tensor)
        self._state_chunk = functools.lru_cache(1)(lambda item: self._training.read_tensor(item))
        self._formats: set[str] = set()

    @functools.cached_property
    def _training(self) -> CheckingReader:
        """The checkpoint with the optimizer and the schedule."""
        folder = folders.optimizer_folder(self.folder)
        return self if folder == self.folder else CheckingReader(folder, self._allow)

    @functools.cached_property
    def _common(self) -> dict[str, Any]:
        return self._training.read_common()

    def iteration(self) -> int | None:
        saved = super().iteration()
        return folders.global_step(self.folder) if saved is None else saved

    def add_schedule(self, scheduler: object, *, strict: bool) -> None:
        """Without a scheduler it is shown too, since it explains the groups' saved rates."""
        saved = next((self._common[key] for key in SCHEDULE_KEYS if key in self._common), None)
        if not saved:
            return
        if scheduler is None:
            self._add_object(SCHEDULER_ITEM, saved)
        elif isinstance(scheduler, OptimizerParamScheduler):
            batch = getattr(self._common.get("args"), "global_batch_size", None) or 1
            self._add_object(SCHEDULER_ITEM, in_unit_of(scheduler.state_dict(), saved, batch))
        elif strict:
            raise CheckpointError(
                f"{self._training.folder} holds Megatron's schedule, which a "
                f"{type(scheduler).__name__} cannot take. Pass a scheduler from get_scheduler. Or "
                "leave yours out, pass hyperparameters='own', and bring it to the saved step."
            )

    def add_optimizer(
        self, optimizer: object, contents: Contents, layout: Layout, *, keep_own: bool
    ) -> None:
        """Show the optimizer's state, if there is any, in pgkit's form."""
        if not any(map(_OF_OPTIMIZER.match, self._training.items)):
            return
        by_link = self._settings_by_link()
        state = [self._common.get("optimizer"), by_link]
        self._formats = set(values_named("param_state_sharding_type", state))
        if self._formats - _FORMATS or not saved_groups(state):
            name = min(self._formats - _FORMATS, default="unknown")
            raise CheckpointError(
                f"{self._training.folder} holds its optimizer in Megatron's {name!r} format, "
                f"which cannot be resharded. To resume it, {_CONVERT}. {_AFRESH}"
            )
        if not keep_own and (absent := groups_without_match(state, optimizer)):
            raise CheckpointError(
                f"{self._training.folder} was saved with a parameter group that this optimizer "
                f"lacks: {absent[0]}. Configure it as the saved run did, for example with "
                "decoupled_lr, or pass hyperparameters='own'."
            )
        for shard in contents.shards:
            self._own[canonical_key(shard.key)].append(shard)
        if _IN_BUCKETS in self._formats:
            self._add_state(self._pieces_in_buckets(by_link, contents, layout))
        else:
            shapes = {shard.key: shard.global_shape for shard in contents.shards}
            shapes |= {key: tuple(stored.size) for key, stored in self._weights.items()}
            self._add_state(list(pieces_by_weight(self._training.tensors, shapes)))
        self._add_object(OPTIMIZER_ITEM, settings_from(state, optimizer, contents.shards))

    def require_weights(self) -> None:
        """Without stored weights, only master weights can show that the model's are right."""
        if self.pretrained and not any(key.startswith(MASTER_PREFIX) for key in self.tensors):
            raise CheckpointError(
                f"{self.folder} has no weights, as verl saved them as Hugging Face files. Load "
                f"those with from_pretrained({str(self.pretrained)!r}). The optimizer can then be "
                "resumed too, if it had master weights."
            )

    def read_object(self, key: str) -> Any:
        return self._objects[key] if key in self._objects else super().read_object(key)

    def chunks(self, key: str) -> list[Box]:
        """Of a state in buckets, only this rank's are known."""
        if _IN_BUCKETS in self._formats and key not in self._weights:
            return [Box(tuple(c.offsets), tuple(c.sizes)) for c in self.tensors[key].chunks]
        return super().chunks(key)

    def check_items(self, indexes: Iterable[MetadataIndex]) -> None:
        """It also holds each master weight to its weight."""
        wanted = {index for index in indexes if index.fqn not in self._objects}
        super().check_items(wanted - self._pieces.keys())
        for piece in sorted(
            map(self._pieces.__getitem__, wanted & self._pieces.keys()), key=_place
        ):
            self._values(piece)

    def fill(self, reads: Iterable[Read]) -> None:
        reads = list(reads)
        super().fill(read for read in reads if read.item not in self._pieces)
        of_state = ((self._pieces[read.item], read) for read in reads if read.item in self._pieces)
        for piece, read in sorted(of_state, key=lambda pair: _place(pair[0])):
            read.target.copy_(self._values(piece, check=False)[read.part.slices_in(piece.box)])

    def _add_object(self, key: str, value: object) -> None:
        self._objects[key], self.items[key] = value, BytesStorageMetadata()

    def _add_state(self, pieces: list[StatePiece]) -> None:
        """It takes the place of the stored state."""
        self._pieces = {MetadataIndex(piece.key, piece.box.offset): piece for piece in pieces}
        self.tensors = dict(self._weights)
        for piece in self._pieces.values():
            if piece.key not in self.tensors:
                whole = (TensorProperties(torch.float32), torch.Size(piece.shape))
                self.tensors[piece.key] = TensorStorageMetadata(*whole, [])
            chunk = ChunkStorageMetadata(torch.Size(piece.box.offset), torch.Size(piece.box.shape))
            self.tensors[piece.key].chunks.append(chunk)

    def _settings_by_link(self) -> dict[int, dict[str, object]]:
        """Beside buckets, each rank stores them as objects, all alike."""
        by_link: dict[int, dict[str, object]] = defaultdict(dict)
        for found in filter(None, map(_SETTINGS_ITEM.fullmatch, self._training.items)):
            if found[2] not in (settings := by_link[int(found[1] or 0)]):
                settings[found[2]] = self._training.read_settings(found[0])
        return by_link

    def _pieces_in_buckets(
        self, by_link: dict[int, dict[str, object]], contents: Contents, layout: Layout
    ) -> list[StatePiece]:
        """If several orders of the parameters fit, the values where they differ must tell."""
        experts = [
            n for n, link in by_link.items() if any(values_named("is_expert_parallel", link))
        ]
        fitting = fitting_pieces(self._training.tensors, experts, self._weights, contents, layout)
        if len(fitting) > 1:
            agreed = set.intersection(*map(set, fitting))
            fitting = [each for each in fitting if self._hold(p for p in each if p not in agreed)]
        if len(fitting) != 1:
            self._require_same_shapes(contents.shards)
            raise self._bucket_refusal("has buckets that do not fit this model's parameters")
        return fitting[0]

    def _require_same_shapes(self, shards: Sequence[Shard]) -> None:
        """No layout or conversion would make the buckets of another model fit."""
        names = match_keys((shard.key for shard in shards), self._weights)
        for shard in (shard for shard in shards if shard.key in names and not shard.padded):
            if (shape := tuple(self._weights[names[shard.key]].size)) != shard.global_shape:
                raise CheckpointError(
                    f"{names[shard.key]} in {self.folder} has shape {shape}, but here it has "
                    f"{shard.global_shape}. Build the model as it was saved."
                )

    def _hold(self, pieces: Iterable[StatePiece]) -> bool:
        masters = [piece for piece in pieces if piece.key.startswith(MASTER_PREFIX)]
        try:
            for piece in masters[:_PROBES]:
                self._values(piece)
        except _OtherWeightsError:
            return False
        return True

    def _values(self, piece: StatePiece, *, check: bool = True) -> torch.Tensor:
        stored = self._state_chunk(piece.item).reshape(-1)
        values = stored[piece.first : piece.first + piece.box.numel].view(piece.box.shape)
        if not piece.key.startswith(MASTER_PREFIX):
            return values
        if not (self.pretrained or self._formats & _FROM_BUCKETS):
            return values
        # The precision-aware optimizer may keep only what each master has beyond its bf16 weight.
        # `fully_reshardable` stores those integers as floats, with nothing to mark them.
        key, are_integers = piece.key.removeprefix(MASTER_PREFIX), values.dtype == torch.int16
        may_be = are_integers or (_GATHERED in self._formats and values.equal(values.round()))
        weights = list(self._weights_in(key, piece.box)) if check or may_be else []
        if not are_integers and all(_rounds_to(values[at], part) for at, part in weights):
            return values
        if not may_be or key not in self._weights:
            raise _OtherWeightsError(self._mismatch(key))
        bits = values.to(torch.int32)
        for at, part in weights:
            bits[at] += part.float().view(torch.int32)
        return bits.view(torch.float32)

    def _weights_in(self, key: str, box: Box) -> Iterator[tuple[tuple[slice, ...], torch.Tensor]]:
        """The stored weights, or else this rank's own, each with its place in `box`."""
        if key in self._weights:
            index = self._index(key)
            for number, part in index.overlapping(box):
                chunk = index.boxes[number]
                stored = self._weight_chunk(MetadataIndex(key, chunk.offset)).view(chunk.shape)
                yield part.slices_in(box), stored[part.slices_in(chunk)]
            return
        for shard in self._own[canonical_key(key)]:
            real = Box.whole(shard.global_shape)
            if shard.vocabulary:
                real = real.along(shard.stacked_axes, 0, shard.vocabulary)
            if (held := shard.box.intersect(real)) and (shared := held.intersect(box)):
                yield shared.slices_in(box), shard.tensor[shared.slices_in(shard.box)].cpu()

    def _mismatch(self, key: str) -> str:
        if self.pretrained:
            return (
                f"{self.folder} has no weights, and its master weights are not those of this "
                f"model's {key}. Make the model with from_pretrained({str(self.pretrained)!r}) "
                "first. A run with store_param_remainders cannot be checked so, and needs verl's "
                "use_dist_checkpointing."
            )
        problem = f"has master weights for {key} that are not its weights"
        if _IN_BUCKETS in self._formats:
            return str(self._bucket_refusal(problem))
        return (
            f"{self._training.folder} {problem}. Either those were in FP8, or Megatron has saved "
            f"the state in the wrong place, as 0.16 does after a padded bucket. {_AFRESH}"
        )

    def _bucket_refusal(self, problem: str) -> CheckpointError:
        args = self._common.get("args")
        names = (*(f"{size}_model_parallel_size" for size in _SIZES), "expert_tensor_parallel_size")
        sizes = ", ".join(f"{name}={getattr(args, name)}" for name in names if hasattr(args, name))
        return CheckpointError(
            f"{self._training.folder} {problem}. Its optimizer is in Megatron's {_IN_BUCKETS!r} "
            "format, which needs the same trained parameters and the model-parallel sizes of the "
            f"saved run{f' ({sizes})' if sizes else ''}. Load it on those, and save it to get a "
            f"checkpoint for any layout. Or {_CONVERT}. {_AFRESH}"
        )


class _OtherWeightsError(CheckpointError):
    pass


def _rounds_to(masters: torch.Tensor, weights: torch.Tensor) -> bool:
    """To within a step of bf16, which is the coarsest type of either."""
    return torch.allclose(weights.float(), masters.float(), rtol=2**-7, atol=1e-7, equal_nan=True)


def _place(piece: StatePiece) -> tuple[str, tuple[int, ...]]:
    """In this order, each stored chunk is read once."""
    return piece.item.fqn, tuple(piece.item.offset or ())
