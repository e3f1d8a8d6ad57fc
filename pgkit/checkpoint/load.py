"""`load_checkpoint`."""

import os
import warnings
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from typing import Any, Literal

import attrs
from torch.distributed import ProcessGroup

from pgkit.arguments import as_count, as_directory, as_flag
from pgkit.checkpoint.background import finish_earlier_saves
from pgkit.checkpoint.groups import PartsCall, resolve_call_groups
from pgkit.checkpoint.loading import Loading, LoadOptions
from pgkit.checkpoint.parts import PartsLoading
from pgkit.checkpoint.stock.folders import locate_in_verl
from pgkit.checkpoint.stock.reader import StockReader
from pgkit.checkpoint.storage.directory import TRACKER_FILE, locate, passed_over
from pgkit.checkpoint.storage.errors import CheckpointError
from pgkit.checkpoint.storage.reader import CheckingReader
from pgkit.checkpoint.storage.record import RECORD_FILE
from pgkit.collections import ProcessGroupCollection
from pgkit.errors import ConfigError, listed


@attrs.frozen
class LoadResult:
    """What `load_checkpoint` found.

    Attributes:
        iteration: As it was saved.
        extra: What the member in this one's place saved, or the one value that all did. For
            Megatron's own checkpoint, its unsharded values.
        rng_restored: Whether the random streams go on exactly. On another layout they are derived
            afresh from the saved seed and the iteration.
        optimizer_restored: Whether an optimizer's state was loaded. If not, only its fp32 master
            weights changed, to follow the model.
        path: The checkpoint's folder.
        missing_keys: With `strict=False`, what was left as it was, and the frozen weights that
            differ from those that the checkpoint relies on.
        unexpected_keys: With `strict=False`, the stored tensors and rows that nothing took.
    """

    iteration: int
    extra: Any
    rng_restored: bool
    optimizer_restored: bool
    path: Path
    missing_keys: tuple[str, ...] = ()
    unexpected_keys: tuple[str, ...] = ()


def load_checkpoint(
    directory: str | os.PathLike[str],
    model: object,
    optimizer: object = None,
    opt_param_scheduler: object = None,
    *,
    iteration: int | None = None,
    weights_only: bool = False,
    strict: bool = True,
    allow: Iterable[object] = (),
    groups: ProcessGroupCollection | None = None,
    tp_group: ProcessGroup | None = None,
    pp_group: ProcessGroup | None = None,
    dp_cp_group: ProcessGroup | None = None,
    vocab_size: int | None = None,
    hyperparameters: Literal["saved", "own"] | None = None,
    all_extras: bool = False,
) -> LoadResult:
    """Load in place, whatever layout it was saved on. All members call it.

    Keys, shapes and checksums are checked on every member before anything is changed on any.

    Args:
        directory: As given to `save_checkpoint`, or one checkpoint's own folder. It may also be
            one that stock Megatron, or verl's Megatron engine, has saved to.
        model: A module, a list of chunks, a `MultimodalModel`, or a sharded state dict of your own.
        optimizer: It gets its state, which the checkpoint must have unless `weights_only`.
        opt_param_scheduler: Likewise.
        iteration: The default is the one saved last.
        weights_only: Start a new run from these weights: leave the optimizer's moments, the
            scheduler, the random streams and a witness as they are.
        strict: Refuse missing and unexpected keys, and another vocabulary, head or frozen base.
        allow: Classes and functions that unpickling may call, beside plain data and tensors.
        groups: The collection.
        tp_group: The tensor-parallel group, in place of the collection's.
        pp_group: The pipeline-parallel group, likewise.
        dp_cp_group: The data- and context-parallel group, likewise.
        vocab_size: The real size of a vocabulary that you pad yourself, for another TP size.
        hyperparameters: Whose rates, weight decay, betas and schedule to go on with, if the program
            has changed them: the `"saved"` ones or its `"own"`. By default a change is refused.
        all_extras: Give `.extra` as a dict of each saved member's value, by its `Coords`.

    Raises:
        NoCheckpointError: The directory is absent, or holds no checkpoint.
        CheckpointError: On every member, naming the damaged file or the key that does not fit.
    """
    with closing(resolve_call_groups(model, groups, tp_group, pp_group, dp_cp_group)) as call:
        collective = call.collective()
        own: dict[str, Any] = {}

        def read_arguments() -> dict[str, object]:
            if failure := finish_earlier_saves(call.groups, directory):
                raise failure
            own["directory"] = str(as_directory(directory))
            own["iteration"] = None if iteration is None else as_count("iteration", iteration, 0)
            own["weights_only"] = as_flag("weights_only", weights_only)
            own["strict"] = as_flag("strict", strict, absent=True)
            own["vocab_size"] = None if vocab_size is None else as_count("vocab_size", vocab_size)
            own["hyperparameters"] = _as_side(hyperparameters)
            own["all_extras"] = as_flag("all_extras", all_extras)
            own["optimizer is None"] = optimizer is None
            own["opt_param_scheduler is None"] = opt_param_scheduler is None
            return own

        def find(arguments: list[dict[str, object]]) -> tuple[Path, dict[int, bool]]:
            collective.require_same(arguments)
            if found := locate_in_verl(path := Path(own["directory"]), own["iteration"]):
                return found, {}
            found = locate(path, own["iteration"])
            return found, passed_over(path, found) if iteration is None else {}

        folder, others = collective.begin("load a checkpoint", read_arguments, find)
        iteration = own["iteration"]
        options = LoadOptions(**{name: own[name] for name in LoadOptions._fields})
        with collective.before("match a checkpoint"):
            kind = CheckingReader if (folder / RECORD_FILE).exists() else StockReader
            reader = kind(folder, _as_allowed(allow))
            loading = PartsLoading if isinstance(call, PartsCall) else Loading
            model = call.model.chunks if isinstance(call, PartsCall) else model
            job = loading(reader, call, model, optimizer, opt_param_scheduler, options)
            if iteration not in (None, job.iteration):
                raise CheckpointError(f"{folder} holds iteration {job.iteration}, not {iteration}.")
        verdict = collective.step("match a checkpoint", job.report, job.compare)
        collective.step("check a checkpoint", job.check)
        collective.step("read a checkpoint", lambda: job.apply(verdict))
    if later := [number for number, certain in others.items() if certain or not job.is_older]:
        warnings.warn(
            f"Loaded {folder}, as {TRACKER_FILE} says, though iterations {listed(later)} were "
            "saved after it. Pass iteration= to choose.",
            stacklevel=2,
        )
    if verdict.never_saved:
        warnings.warn(
            f"{folder} lacks {listed(verdict.never_saved)}, which Megatron and earlier versions of "
            "pgkit did not save. The model keeps the values that it had.",
            stacklevel=2,
        )
    if job.stored_unsplit:
        warnings.warn(
            f"{folder} holds only one rank's part of {listed(sorted(job.stored_unsplit))}, which "
            "every rank now has. It was saved without regard to the marks that split it.",
            stacklevel=2,
        )
    restored = (job.rng_state is not None, job.settings is not None)
    return LoadResult(
        job.iteration, job.extra, *restored, folder, verdict.missing, verdict.unexpected
    )


def _as_side(hyperparameters: object) -> object:
    if hyperparameters not in (None, "saved", "own"):
        raise ConfigError(f"{hyperparameters=} is not a choice. Give 'saved' or 'own'.")
    return hyperparameters


def _as_allowed(allow: object) -> list[object]:
    allowed = list(allow) if isinstance(allow, Iterable) and not callable(allow) else [allow]
    if not all(map(callable, allowed)):
        raise ConfigError(f"allow={allow!r} cannot be used. Give a list of classes, not of names.")
    return allowed
