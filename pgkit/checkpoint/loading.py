"""One rank's part in a load: match, then check, and only then change anything."""

import functools
import operator
from collections import defaultdict
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.metadata import MetadataIndex

from pgkit.checkpoint.contents import Entry, contents_of, view_of
from pgkit.checkpoint.crossing import under_stored_keys
from pgkit.checkpoint.extra import all_extras, own_extra
from pgkit.checkpoint.groups import CallGroups
from pgkit.checkpoint.hyperparameters import Change, changed_groups, require_unchanged
from pgkit.checkpoint.keys import Held, unexpected_keys
from pgkit.checkpoint.left_out import Parts, differing, sketch_left_out, whole_sketches
from pgkit.checkpoint.partial import with_new_groups
from pgkit.checkpoint.replicas import undeclared_parameters
from pgkit.checkpoint.rng import (
    ProcessSeed,
    derive_rng,
    process_seed,
    replicas_vary,
    restore_rng,
    rng_item,
    same_places,
)
from pgkit.checkpoint.stock.reader import StockReader
from pgkit.checkpoint.storage.errors import CheckpointError
from pgkit.checkpoint.storage.keys import (
    ADAPTER_ITEM,
    LEFT_OUT_ITEM,
    LORA_ITEM,
    OPTIMIZER_ITEM,
    OWN_PREFIX,
    PARTS_ITEM,
    REVISION_ITEM,
    SCHEDULER_ITEM,
    SPLIT_ITEM,
    WITNESS_KEYS,
)
from pgkit.checkpoint.storage.reader import CheckingReader
from pgkit.checkpoint.storage.record import Record
from pgkit.checkpoint.targets import ShardsPlanner
from pgkit.errors import listed
from pgkit.models.lora import lora_of
from pgkit.models.record import state_tensors
from pgkit.protocols import Model
from pgkit.tensors.aliases import match_keys
from pgkit.tensors.kinds.muon import MuonState, are_muons
from pgkit.tensors.optimizer import MASTER_PREFIX
from pgkit.tensors.optimizer_settings import groups_in_settings, scale_by_group
from pgkit.tensors.shard import Shard
from pgkit.upstream.megatron import schedulers
from pgkit.upstream.megatron.optimizers import slots_by_optimizer

_ABSENT = object()
_OPTIMIZER, _SCHEDULER = "optimizer", "opt_param_scheduler"  # among the missing keys
_NOT_EXTRA = ("content_metadata", "optimizer")


class LoadOptions(NamedTuple):
    """The arguments of `load_checkpoint`, once they are checked."""

    weights_only: bool
    strict: bool
    vocab_size: int | None
    hyperparameters: schedulers.Side | None
    all_extras: bool


class LoadReport(NamedTuple):
    held: Held
    missing: set[str]
    seed: ProcessSeed
    never_saved: set[str]
    unexpected_rows: set[str]
    left_out: Parts


class LoadVerdict(NamedTuple):
    missing: tuple[str, ...]
    unexpected: tuple[str, ...]
    replicas_vary: bool
    never_saved: tuple[str, ...]


class Loading:
    def __init__(
        self,
        reader: CheckingReader,
        call: CallGroups,
        model: Any,
        optimizer: object,
        scheduler: Any,
        options: LoadOptions,
    ) -> None:
        self._options, weights_only, strict = options, options.weights_only, options.strict
        self._reader, self._call, self._strict = reader, call, strict
        self._optimizer, self._scheduler, self._resumes = optimizer, scheduler, not weights_only
        self._side = options.hyperparameters or schedulers.chosen_side(scheduler)
        groups = call.groups
        self._place = call.layout.ranks.index(dist.get_rank())
        self._common = reader.read_common()
        saved = reader.iteration()
        self.iteration: int = self._common.get("iteration", 0) if saved is None else saved
        self.is_older = REVISION_ITEM not in reader.items
        self.stored_unsplit: set[str] = set()
        metadata = self._common.get("content_metadata") or {}
        self._contents = contents_of(model, groups, metadata, self._is_stored_unsplit)
        self._contents = under_stored_keys(self._contents, reader.tensors)
        if strict and LORA_ITEM in reader.items and self._contents.modules:
            _require_same_scaling(reader, model)
        if ADAPTER_ITEM in reader.items:
            self._contents = self._contents.without_base(model)
        if isinstance(reader, StockReader):
            self._translate(reader)
        self.settings = self._optimizer_settings()
        if strict and self.settings is not None:
            _require_same_algorithm(reader, self.settings, optimizer)
        self.extra: Any = None
        self.rng_state: Any = None
        self._scheduler_state: Any = None
        self._values: list[tuple[Entry, object]] = []

        shards, is_model = self._contents.shards, bool(self._contents.modules)
        self._planner = ShardsPlanner(reader, strict=strict, vocab_size=options.vocab_size)
        # What a witness knows is about the saved run, not about its weights.
        self._weights_alone = weights_only and is_model
        apart = state_tensors(model) if self._weights_alone else set()
        weights = [shard for shard in shards if shard.owner not in apart]
        # The model has these weights already, and the master weights are checked against them.
        self._has_weights = not (is_model and isinstance(reader, StockReader) and reader.pretrained)
        if not self._has_weights:
            masters = match_keys((MASTER_PREFIX + shard.key for shard in weights), reader.tensors)
            exact = (shard for shard in weights if shard.tensor.dtype == torch.float32)
            weights = [shard for shard in exact if MASTER_PREFIX + shard.key in masters]
        self._planner.add_weights(weights, from_masters=self.settings is not None)
        view = view_of(model, groups)
        if self.settings is not None:
            self._state = view.optimizer_target(optimizer, shards)
            self._planner.add_optimizer_state(self._state.shards)
        self._write = view.write(optimizer, sets_masters=self.settings is not None)

    def report(self) -> LoadReport:
        missing = self._planner.missing | set(undeclared_parameters(self._contents))
        for entry in self._contents.entries:
            # Layers with and without Transformer Engine differ in their `_extra_state`.
            optional = "_extra_state" in entry.key and (entry.of_engine or _is_empty(entry.value))
            found = entry.key in self._reader.items or self._in_common(entry) is not _ABSENT
            if not found and not optional:
                missing.add(entry.key if entry.path is None else ".".join(map(str, entry.path)))
        for name, given, key in (
            (_OPTIMIZER, self._optimizer, OPTIMIZER_ITEM),
            (_SCHEDULER, self._scheduler, SCHEDULER_ITEM),
        ):
            if self._resumes and given is not None and key not in self._reader.items:
                missing.add(name)
        shards = self._contents.shards
        stored = match_keys((shard.key for shard in shards), self._reader.tensors)
        held = defaultdict(set)
        for shard in (shard for shard in shards if shard.key in stored):
            held[stored[shard.key]].add(shard.box.offset[: shard.stacked_axes])
        never_saved = missing & self._contents.added if self.is_older else set()
        groups, relies = self._call.groups, LEFT_OUT_ITEM in self._reader.items
        left_out = sketch_left_out(self._contents, groups.layout) if relies else {}
        findings = (never_saved, self._planner.unexpected, left_out)
        return LoadReport(held, missing, process_seed(groups), *findings)

    def compare(self, reports: list[LoadReport]) -> LoadVerdict:
        """The missing and the unexpected keys, over all members."""
        missing = sorted(set().union(*(report.missing for report in reports)))
        untaken = unexpected_keys(self._reader.tensors, (report.held for report in reports))
        untaken = untaken if self._has_weights else []
        passed_over = WITNESS_KEYS.values() if self._weights_alone else ()
        unexpected = [key for key in untaken if key not in passed_over]
        unexpected += sorted(set().union(*(report.unexpected_rows for report in reports)))
        never_saved = set().union(*(report.never_saved for report in reports))
        lost = [key for key in missing if key not in never_saved]
        if self._strict and (lost or unexpected):
            kinds = (("Missing from it", lost), ("Unexpected in it", unexpected))
            problems = " ".join(f"{kind}: {listed(names)}." for kind, names in kinds if names)
            if {_OPTIMIZER, _SCHEDULER} & set(lost):
                problems += (
                    " To resume, pass the iteration= of a checkpoint that has it. To start a new "
                    "run from these weights, pass weights_only=True."
                )
            raise CheckpointError(
                f"{self._reader.folder} does not fit. {problems} To load the rest all the same, "
                "pass strict=False."
            )
        missing += self._other_base(reports)
        vary = replicas_vary(report.seed for report in reports)
        return LoadVerdict(tuple(missing), tuple(unexpected), vary, tuple(sorted(never_saved)))

    def check(self) -> None:
        """Verify every byte that this rank will use, and decode the objects."""
        reader = self._reader
        share = slice(self._place, None, self._call.layout.world_size)
        for name, size in list(reader.file_sizes().items())[share]:
            reader.check_size(name, size)
        # These are small, so they are checked even where this load has no use for them.
        own_items = [key for key in reader.items if key.startswith(OWN_PREFIX)]
        reader.check_items(map(MetadataIndex, own_items[share]))
        reader.check_items(read.item for read in self._planner.reads())
        for entry in self._contents.entries:
            if entry.ignored:
                continue
            stored = entry.key in reader.items
            value = reader.read_object(entry.key) if stored else self._in_common(entry)
            if value is not _ABSENT and not (entry.of_engine and _is_empty(value)):
                _require_fit(entry, value)
                self._values.append((entry, value))
        if self._resumes and self._scheduler is not None and SCHEDULER_ITEM in reader.items:
            self._scheduler_state = reader.read_object(SCHEDULER_ITEM)
            if self.settings and isinstance(self._scheduler, torch.optim.lr_scheduler.LRScheduler):
                old = groups_in_settings(self._optimizer, self._contents.shards, self.settings)
                present = self._scheduler.state_dict()
                self._scheduler_state = with_new_groups(self._scheduler_state, present, old)
        self._check_hyperparameters()
        if (record := reader.record) is None:
            self.extra = {k: v for k, v in self._common.items() if k not in _NOT_EXTRA}
            return
        self._read_own(record)

    def _read_own(self, record: Record) -> None:
        """What the member in this one's place saved for itself."""
        reader, groups = self._reader, self._call.groups
        if self._options.all_extras:
            self.extra = all_extras(reader)
        else:
            self.extra = own_extra(reader, groups.layout, resumes=self._resumes)
        same_layout = PARTS_ITEM not in reader.items and same_places(record.layout, groups.layout)
        if self._resumes and same_layout and record.rng["device"] == groups.device.type:
            self.rng_state = reader.read_object(rng_item(groups))

    def apply(self, verdict: LoadVerdict) -> None:
        groups = self._call.groups
        shards, without_state = self._contents.shards, self._planner.without_state
        with self._write as write:
            self._planner.fill_weights()
            for entry, value in self._values:
                entry.put(value)
            with groups.activate():
                self._contents.hand_to_modules()
            filled = dict(self._planner.filled())
            write.written = {shard: filled.get(shard) for shard in shards}
        if self.settings is not None:
            with self._state.writing(self.settings, without_state, keep_own=self._side == "own"):
                self._planner.fill_optimizer_state()
        if self._scheduler_state is not None:
            schedulers.load_scheduler_state(self._scheduler, self._scheduler_state, self._side)
        self._restore_streams(verdict)  # last, so that nothing draws from them afterwards

    def _restore_streams(self, verdict: LoadVerdict) -> None:
        reader, groups = self._reader, self._call.groups
        if self.rng_state is not None:
            restore_rng(self._call, self.rng_state)
        elif self._resumes and reader.record:
            derive_rng(self._call, reader.record.rng, self.iteration, verdict.replicas_vary)
        elif self.settings is not None:  # the streams must not repeat the first steps' draws
            derive_rng(self._call, groups.rng.state_dict(), self.iteration, verdict.replicas_vary)

    def _other_base(self, reports: list[LoadReport]) -> list[str]:
        """The frozen weights that the checkpoint left out, and that had other values then."""
        if LEFT_OUT_ITEM not in self._reader.items:
            return []
        own = whole_sketches(report.left_out for report in reports)
        changed = differing(self._reader.read_object(LEFT_OUT_ITEM), own)
        if changed and self._strict:
            raise CheckpointError(
                f"{self._reader.folder} leaves out frozen weights, and was saved with other values "
                f"of {listed(changed)} than this model has. Load the base model that it was "
                "trained on first or, to put it on this one, pass strict=False."
            )
        return changed

    def _check_hyperparameters(self) -> None:
        reader, scheduler, state = self._reader, self._scheduler, self._scheduler_state
        if self._side == "own" and state and not schedulers.can_keep_own(scheduler, state):
            raise CheckpointError(
                f"hyperparameters='own' cannot bring this {type(scheduler).__name__} to the saved "
                "step. Pass 'saved', and change its settings after the load."
            )
        if self._side:
            return
        changes: list[Change] = []
        if self.settings is not None:
            changes += changed_groups(
                self._optimizer,
                self._contents.shards,
                self.settings,
                self._planner.without_state,
                scheduler,
                was_scheduled=SCHEDULER_ITEM in reader.items,
            )
        if state is not None:
            changes += schedulers.changed_schedule(scheduler, state)
            changes += schedulers.changed_function(scheduler, reader.read_object(SCHEDULER_ITEM))
        require_unchanged(reader.folder, changes)

    def _is_stored_unsplit(self, declared: Shard) -> bool:
        """Megatron, and pgkit before it honoured marks, stored one rank's part as the whole."""
        reader, present = self._reader, self._call.groups.layout
        stored, saved = reader.tensors.get(declared.key), reader.record
        if not stored or SPLIT_ITEM in reader.items or stored.size != declared.global_shape:
            return False
        sizes = ("tp", "ep", "expt_tp")
        if saved and any(getattr(saved.layout, size) != getattr(present, size) for size in sizes):
            return False
        self.stored_unsplit.add(declared.key)
        return True

    def _optimizer_settings(self) -> dict[str, object] | None:
        reader = self._reader
        if self._optimizer is None or not self._resumes or OPTIMIZER_ITEM not in reader.items:
            return None
        settings: dict[str, Any] = reader.read_object(OPTIMIZER_ITEM)
        if self.is_older and reader.record:
            scale_by_group(settings)
        return settings

    def _translate(self, reader: StockReader) -> None:
        if self._resumes and self._optimizer is not None:
            layout, keep_own = self._call.groups.layout, self._side == "own"
            reader.add_optimizer(self._optimizer, self._contents, layout, keep_own=keep_own)
        if self._resumes and (self._scheduler is not None or self._optimizer is not None):
            reader.add_schedule(self._scheduler, strict=self._strict)
        if self._contents.modules:
            reader.require_weights()

    def _in_common(self, entry: Entry) -> object:
        """Megatron keeps an unsharded value at its path in the common state."""
        if entry.path is None or self._reader.record:
            return _ABSENT
        try:
            return functools.reduce(operator.getitem, entry.path, self._common)
        except (LookupError, TypeError):
            return _ABSENT


def _require_same_scaling(reader: CheckingReader, model: Model) -> None:
    own = lora.scaling if (lora := lora_of(model)) else {}
    for name, saved in reader.read_object(LORA_ITEM).items():
        if own.get(name, saved) != saved:
            raise CheckpointError(
                f"{reader.folder} was saved with lora.{name}={saved!r}, and the model has "
                f"{own[name]!r}. Give that value, or pass strict=False."
            )


def _require_same_algorithm(
    reader: CheckingReader, settings: dict[str, object], optimizer: object
) -> None:
    is_muon = any(MuonState.describes(inner) for inner, _ in slots_by_optimizer(optimizer))
    if is_muon != are_muons(settings):
        saved, own = ("Adam or SGD", "Muon") if is_muon else ("Muon", "Adam or SGD")
        raise CheckpointError(
            f"{reader.folder} holds the state of {saved}, and the optimizer is {own}. Build the "
            "optimizer that saved it or, to start this one afresh, pass weights_only=True."
        )


def _is_empty(value: object) -> bool:
    return value is None or (isinstance(value, torch.Tensor) and not value.numel())


def _require_fit(entry: Entry, value: object) -> None:
    """An unsharded tensor is filled in place."""
    if entry.path is not None and isinstance(entry.value, torch.Tensor):
        shape = tuple(value.shape) if isinstance(value, torch.Tensor) else None
        if shape != tuple(entry.value.shape):
            raise CheckpointError(
                f"{'.'.join(map(str, entry.path))} was saved with shape {shape}, but here it has "
                f"{tuple(entry.value.shape)}. Make them agree."
            )
