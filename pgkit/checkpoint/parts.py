"""What differs in the checkpoint of a model of several parts.

The tensors are those of one model. The members are recorded as if all were data-parallel, and each
part has its own layout and random streams beside that.
"""

from collections.abc import Mapping
from typing import Any

import torch.distributed as dist

from pgkit.checkpoint.extra import all_extras
from pgkit.checkpoint.fingerprint import fingerprint
from pgkit.checkpoint.groups import CallGroups, PartsCall
from pgkit.checkpoint.loading import Loading, LoadReport, LoadVerdict
from pgkit.checkpoint.rng import (
    ProcessSeed,
    derive_rng,
    restore_rng,
    rng_item,
    rng_object,
    same_places,
)
from pgkit.checkpoint.snapshot import Snapshot
from pgkit.checkpoint.stock.reader import StockReader
from pgkit.checkpoint.storage.errors import CheckpointError
from pgkit.checkpoint.storage.keys import PARTS_ITEM, item_key
from pgkit.checkpoint.storage.pickles import encode
from pgkit.checkpoint.storage.record import Record
from pgkit.layout import Layout
from pgkit.models.parts import LANGUAGE, ModelPart, Parts


def _origin_item(part: ModelPart) -> str:
    return item_key(f"pgkit.parts.{part.name}.rng_origin")


def _streams_item(part: ModelPart) -> str:
    return f"pgkit.parts.{part.name}.{rng_item(part.collection).removeprefix('pgkit.')}"


def add_parts(snapshot: Snapshot, model: Parts) -> None:
    """`snapshot` is of all of this rank's chunks, on its first part's collection."""
    at = [each.key for each in snapshot.candidates].index(rng_item(model.own[0].collection))
    del snapshot.parts[at], snapshot.candidates[at]
    snapshot.links = []  # Megatron's own script has no such model to resume
    layouts = {name: part.layout.to_dict() for name, part in model.parts.items()}
    snapshot.add_object(PARTS_ITEM, encode([layouts]))
    for part in model.own:
        state = rng_object(part.collection).data
        snapshot.add_object(_streams_item(part), encode([state]))
        if dist.get_rank() == part.layout.ranks[0]:
            origin = {name: state["streams"][name] for name in snapshot.rng_origin}
            snapshot.add_object(_origin_item(part), encode([origin]))


class PartsLoading(Loading):
    """It also loads a checkpoint of the language model alone, with `strict=False`."""

    _call: PartsCall

    def report(self) -> LoadReport:
        report = super().report()
        if self._call.model.own[0].name == LANGUAGE:
            return report
        return report._replace(seed=ProcessSeed((-1, -1), None))  # it is no replica of theirs

    def _translate(self, reader: StockReader) -> None:
        raise CheckpointError(
            f"{reader.folder} was not saved by pgkit, so it cannot be loaded into a "
            "MultimodalModel. Load it into model.language, on the ranks where that is not None."
        )

    def _read_own(self, record: Record) -> None:
        reader, model = self._reader, self._call.model
        saved = reader.read_object(PARTS_ITEM) if PARTS_ITEM in reader.items else {}
        layouts = {name: Layout.from_dict(fields) for name, fields in saved.items()}
        is_same = layouts.keys() == model.parts.keys() and all(
            same_places(layouts[name], part.layout)
            and _places(layouts[name], record.layout) == _places(part.layout, self._call.layout)
            for name, part in model.parts.items()
        )
        self.extra = (
            all_extras(reader) if self._options.all_extras else self._extra(record, is_same)
        )
        self._origins: dict[ModelPart, Mapping[str, Any]] = {
            part: reader.read_object(key) if key in reader.items else record.rng
            for part in model.own
            for key in [_origin_item(part)]
        }
        if self._resumes and is_same and record.rng["device"] == self._call.groups.device.type:
            self.rng_state = {part: reader.read_object(_streams_item(part)) for part in model.own}

    def _extra(self, record: Record, is_same: bool) -> Any:
        if is_same and (key := record.extra[self._place]):
            return self._reader.read_object(key)
        values = [self._reader.read_object(key) for key in dict.fromkeys(record.extra) if key]
        if len(set(map(fingerprint, values))) == 1:
            return values[0]
        if values and self._resumes and not is_same:
            raise CheckpointError(
                f"The members that saved {self._reader.folder} gave different values as extra, and "
                "on this other arrangement nothing says whose is this rank's. Pass all_extras=True "
                "to get each of them, or weights_only=True to do without them."
            )
        return None

    def _restore_streams(self, verdict: LoadVerdict) -> None:
        for part, origin in self._origins.items() if self._resumes else ():
            call = CallGroups(part.collection)
            if self.rng_state is not None:
                restore_rng(call, self.rng_state[part])
            elif part.name == LANGUAGE:
                derive_rng(call, origin, self.iteration, verdict.replicas_vary)
            else:
                derive_rng(call, {**origin, "seeded": True}, self.iteration, seeded_apart=True)


def _places(part: Layout, whole: Layout) -> list[int]:
    place_of = {rank: place for place, rank in enumerate(whole.ranks)}
    return [place_of[rank] for rank in part.ranks]
