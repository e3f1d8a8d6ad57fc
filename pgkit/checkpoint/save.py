"""`save_checkpoint`."""

import contextlib
import json
import os
import threading
import warnings
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import attrs
import torch.distributed as dist
from torch.distributed import ProcessGroup
from torch.distributed.checkpoint.default_planner import create_default_global_save_plan

from pgkit.arguments import as_count, as_directory, as_flag, truth_spelled
from pgkit.checkpoint.background import BackgroundSave, SaveHandle, finish_earlier_saves
from pgkit.checkpoint.contents import view_of
from pgkit.checkpoint.groups import PartsCall, resolve_call_groups
from pgkit.checkpoint.left_out import whole_sketches
from pgkit.checkpoint.parts import add_parts
from pgkit.checkpoint.plan import plan_writes
from pgkit.checkpoint.replicas import data_loss_warnings
from pgkit.checkpoint.snapshot import Snapshot, take_snapshot
from pgkit.checkpoint.stock.way_back import add_optimizer, alias_masters, schedule_for_megatron
from pgkit.checkpoint.storage.directory import CONFIG_FILE, INDEX_FILE, folder_name
from pgkit.checkpoint.storage.keys import (
    ADAPTER_ITEM,
    LEFT_OUT_ITEM,
    OPTIMIZER_ITEM,
    VOCABULARY_ITEM,
)
from pgkit.checkpoint.storage.pickles import encode
from pgkit.checkpoint.storage.record import FileBlock, Record
from pgkit.checkpoint.storage.retention import require_no_loss
from pgkit.checkpoint.storage.staging import Staging, sync, write_synced
from pgkit.checkpoint.storage.writer import ChecksumWriter, Written
from pgkit.collections import ProcessGroupCollection
from pgkit.collections.collective import Collective
from pgkit.layout import Layout
from pgkit.tensors.optimizer_settings import merge_settings
from pgkit.upstream.megatron.dist_checkpoint import COMMON_FILE

_Intent = tuple[Mapping[str, object], Snapshot]
_SAVE, _PLAN_STEP = "save a checkpoint", "plan a save"
_CHANNEL = "checkpoint"  # apart from other calls', since a save may go on during them
_MEGATRON_CONFIG = {
    "sharded_backend": "torch_dist",
    "sharded_backend_version": 1,
    "common_backend": "torch",
    "common_backend_version": 1,
}


def save_checkpoint(
    directory: str | os.PathLike[str],
    iteration: int,
    model: object,
    optimizer: object = None,
    opt_param_scheduler: object = None,
    *,
    extra: object = None,
    keep: int | None = None,
    async_save: bool = False,
    metadata: Mapping[str, object] | None = None,
    groups: ProcessGroupCollection | None = None,
    tp_group: ProcessGroup | None = None,
    pp_group: ProcessGroup | None = None,
    dp_cp_group: ProcessGroup | None = None,
    adapter_only: bool = False,
    global_batch_size: int | None = None,
) -> SaveHandle:
    """Save to `directory/iter_0000100`, which appears only once it is whole. All members call it.

    Args:
        directory: On a file system that all members share. It is made if need be.
        iteration: An earlier checkpoint of this iteration is replaced once the new one is whole,
            unless it holds more of the run. Your own files in its folder stay.
        model: A module, a list of chunks, a `MultimodalModel`, or a sharded state dict of your own.
        optimizer: Megatron's, or torch's Adam or SGD. Leave it out to save weights only.
        opt_param_scheduler: Anything with `state_dict` and `load_state_dict`.
        extra: Your own data, such as a data loader's position. Process groups in it are dropped.
        keep: Afterwards, delete all but this many of pgkit's checkpoints up to `iteration`.
            An older one stays while no newer one holds all that it does, such as an optimizer.
        async_save: Return once the state is copied to host memory, and write in the background.
        metadata: Passed to the model's `sharded_state_dict`, now and when it is loaded.
        groups: The collection.
        tp_group: The tensor-parallel group, in place of the collection's.
        pp_group: The pipeline-parallel group, likewise.
        dp_cp_group: The data- and context-parallel group, likewise.
        adapter_only: Leave out the frozen weights of a LoRA model. A load checks that it has them.
        global_batch_size: The samples in one step, if your scheduler counts steps. It lets
            Megatron's training script, which counts samples, resume the schedule.

    Returns:
        A handle. Without `async_save`, it is done already.

    Raises:
        CheckpointError: On every member, if any could not write. Earlier checkpoints are intact.
    """
    call = resolve_call_groups(model, groups, tp_group, pp_group, dp_cp_group)
    model = call.model.chunks if isinstance(call, PartsCall) else model
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(call.close)
        groups, collective, opening = call.groups, call.collective(_CHANNEL), None
        failure = finish_earlier_saves(groups, directory)
        if truth_spelled(async_save) and collective.members.has_side_group(_CHANNEL):
            opening = call.collective().begin_in_background(_SAVE)
        else:
            call.collective().begin(_SAVE, tuple)
            collective.connect()
        # It communicates, so it comes before anything that one rank alone might refuse.
        view_of(model, groups).read(changes=())
        with collective.before(_PLAN_STEP):
            if failure:
                raise failure
            async_save = as_flag("async_save", async_save)
            batch = 1 if global_batch_size is None else global_batch_size
            schedule = schedule_for_megatron(
                opt_param_scheduler, as_count("global_batch_size", batch)
            )
            state = (model, optimizer, opt_param_scheduler, extra, metadata)
            job = _Save(
                collective,
                call.layout,
                as_directory(directory),
                as_count("iteration", iteration, 0),
                None if keep is None else as_count("keep", keep, 1),
                opt_param_scheduler is not None,
                take_snapshot(*state, groups, as_flag("adapter_only", adapter_only)),
                opening,
                schedule,
            )
            if isinstance(call, PartsCall):
                add_parts(job.snapshot, call.model)
            if async_save:
                job.snapshot.move_to_host()
        path = job.directory / folder_name(job.iteration)
        if not async_save:
            job.run(threading.Event())
            return SaveHandle(path)
        save = BackgroundSave(path, call, job.run)
        cleanup.pop_all()
        return SaveHandle(path, save)


def _merged(declared: Sequence[Snapshot]) -> dict[str, object]:
    """The items of which each member knows a part, by key."""
    items: dict[str, object] = {
        VOCABULARY_ITEM: {key: n for member in declared for key, n in member.real_rows.items()}
    }
    if views := [member.settings for member in declared if member.settings is not None]:
        items[OPTIMIZER_ITEM] = merge_settings(views)
    if sketches := whole_sketches(member.left_out for member in declared):
        items[LEFT_OUT_ITEM] = sketches
    return items


@attrs.define
class _Save:
    """One save. It may run on another thread, so it touches neither the model nor a collection."""

    collective: Collective
    layout: Layout
    directory: Path
    iteration: int
    keep: int | None
    has_scheduler: bool
    snapshot: Snapshot
    opening: Future[None] | None
    common: dict[str, Any]  # what stock Megatron reads beside the tensors
    rank: int = attrs.Factory(dist.get_rank)
    # Only the first member has these.
    _staging: Staging | None = None
    _extra_keys: list[str | None] = attrs.Factory(list)
    _merged_items: list[tuple[str, bytes]] = attrs.Factory(list)

    def run(self, cancelled: threading.Event) -> None:
        if self.opening:
            self.opening.result()
        try:
            folder, chosen, lost = self.collective.scatter(_PLAN_STEP, self._declare, self._plan)
            parts = [*(self.snapshot.parts[index] for index in chosen), *self._merged_items]
            # With the save's own mark in the name, a reader never mixes two saves of an iteration.
            name = f"__{self.layout.ranks.index(self.rank)}_{folder.name.rpartition('-')[2]}.distcp"
            writer = ChecksumWriter(folder, name, cancelled)
            self.collective.step(
                "write a checkpoint",
                lambda: writer.write_parts(parts),
                lambda written: self._commit(writer, written),
            )
        finally:
            self._close_staging()
        for message in lost:
            warnings.warn(message, stacklevel=3)

    def _declare(self) -> _Intent:
        """What the first member needs to plan: the arguments, and the snapshot without its data."""
        snapshot = self.snapshot
        arguments = {
            "directory": str(self.directory),
            "iteration": self.iteration,
            "keep": self.keep,
            "adapter_only": any(each.key == ADAPTER_ITEM for each in snapshot.candidates),
            "optimizer is None": snapshot.settings is None,
            "opt_param_scheduler is None": not self.has_scheduler,
        }
        return arguments, attrs.evolve(snapshot, parts=[], metadata={})

    def _plan(self, intents: list[_Intent]) -> list[tuple[Path, list[int], list[str]]]:
        arguments, declared = zip(*intents, strict=True)
        self.collective.require_same(arguments)
        chosen = plan_writes([member.candidates for member in declared])
        self._extra_keys = [member.extra_key for member in declared]
        merged = _merged(declared)
        self.common |= {
            "iteration": self.iteration,
            "checkpoint_version": 3.0,
            "content_metadata": self.snapshot.metadata,
        }
        if self.snapshot.links:
            add_optimizer(
                self.common, [member.links for member in declared], merged[OPTIMIZER_ITEM]
            )
        self._merged_items = [(key, encode([value])) for key, value in merged.items()]
        keys = {candidate.key for member in declared for candidate in member.candidates}
        require_no_loss(self.directory / folder_name(self.iteration), keys | merged.keys())
        undeclared = (name for member in declared for name in member.undeclared)
        lost = data_loss_warnings([member.samples for member in declared], undeclared)
        self._staging = Staging(self.directory, self.iteration)
        return [(self._staging.path, own, lost) for own in chosen]

    def _commit(self, writer: ChecksumWriter, written: list[Written]) -> None:
        assert self._staging is not None
        folder = self._staging.path
        _, index = create_default_global_save_plan([member.plan for member in written])
        results = [result for member in written for result in member.results]
        if self.snapshot.links:
            results += alias_masters(index, results)
        writer.finish(index, [results])
        write_synced(folder / COMMON_FILE, encode(self.common))
        write_synced(folder / CONFIG_FILE, json.dumps(_MEGATRON_CONFIG).encode())
        files = {member.file: member.blocks for member in written}
        sync(folder / INDEX_FILE)  # torch syncs it while its end is still in Python's buffer
        for name in (INDEX_FILE, COMMON_FILE, CONFIG_FILE):
            files[name] = [FileBlock.of((folder / name).read_bytes())]
        origin = self.snapshot.rng_origin
        record = Record(self.iteration, self.layout, origin, self._extra_keys, files)
        self._staging.commit(record, self.keep)
        self._close_staging()  # so that no member returns to a directory that is still changing

    def _close_staging(self) -> None:
        staging, self._staging = self._staging, None
        if staging:
            staging.close()
