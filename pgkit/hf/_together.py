"""Work that can fail on one rank, and must then fail on all."""

import pickle
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any, TypeVar

import torch.distributed as dist

from pgkit._core.collective import first_failure, gather
from pgkit._core.compat.megatron.wrappers import Model, is_model
from pgkit._core.groups.resolve import find_collection, resolve_collection
from pgkit._errors import (
    ConfigError,
    GroupError,
    LayoutError,
    MissingExtraError,
    PgkitError,
    listed,
)
from pgkit._ranks import describe_ranks
from pgkit.collections import ProcessGroupCollection

T = TypeVar("T")


class PretrainedError(PgkitError, OSError):
    """A model's files cannot be fetched, read or written, or do not hold what its config says."""


def extra(module: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"{module} is not installed. Install pgkit's hf extra, megatron-pgkit[hf], or run: "
            "pip install transformers safetensors"
        ) from error


def exchange(groups: ProcessGroupCollection, doing: str, work: Callable[[], T]) -> list[T]:
    """Every member's result of `work`. If it raises on any, it raises on all."""
    result, failure = None, None
    try:
        result = work()
        pickle.dumps(result)  # or it would fail below, on this rank alone
    except (ConfigError, GroupError, LayoutError, MissingExtraError, PretrainedError) as error:
        failure = error
    except Exception as error:
        failure = PretrainedError(f"{doing} failed: {type(error).__name__}: {error}")
        failure.__cause__ = error
    report = None if failure is None else (type(failure), str(failure))
    # On gloo, since ranks wait here for downloads and disks.
    outcomes: dict[int, Any] = gather(
        (None if failure else result, report), groups._side_group("hf")
    )
    if failure:
        raise failure
    reports = {rank: report for rank, (_, report) in outcomes.items()}
    if any(reports.values()):
        ranks, (kind, message) = first_failure(reports)
        raise kind(f"On ranks {ranks}: {message}")
    return [result for result, _ in outcomes.values()]


def together(groups: ProcessGroupCollection, doing: str, work: Callable[[], T]) -> T:
    """This rank's result of `work`. If it raises on any member, it raises on all."""
    own: list[T] = []
    exchange(groups, doing, lambda: own.append(work()))
    return own[0]


def collection_of(
    model: Model, groups: ProcessGroupCollection | None, doing: str
) -> ProcessGroupCollection:
    """If one of `model` and `groups` is wrong, the other leads to the members, and all raise."""
    try:
        members = resolve_collection(groups, model)
    except (ConfigError, GroupError):
        known = find_collection(None, model) if is_model(model) else find_collection(groups)
        if known is None:
            raise
        members = known
    return together(members, doing, lambda: resolve_collection(groups, model))


def require_same(groups: ProcessGroupCollection, what: str, values: Sequence[object]) -> None:
    """Refuse `values`, one from each member, unless they are equal."""
    pairs = zip(groups.layout.ranks, values, strict=True)
    if others := [rank for rank, value in pairs if value != values[0]]:
        raise ConfigError(
            f"Ranks {describe_ranks(others)} differ from rank {groups.layout.ranks[0]} in {what}. "
            "Pass the same on every rank."
        )


def is_first(groups: ProcessGroupCollection) -> bool:
    return dist.get_rank() == groups.layout.ranks[0]


def some_of(names: Sequence[str]) -> str:
    return listed(names, most=4)  # Hugging Face's names are long
