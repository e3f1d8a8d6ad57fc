"""In a new process's first step, the members check that it trains on what they do."""

import zlib
from collections.abc import Mapping
from typing import Any

import torch

from pgkit.collections import ProcessGroupCollection
from pgkit.collections.collective import Collective
from pgkit.errors import ConfigError
from pgkit.recovery.replica import Batches
from pgkit.recovery.settings import TrainCall
from pgkit.training.packing import is_packed, lacks_samples


def compared_batches(job: TrainCall, groups: ProcessGroupCollection, is_new: bool) -> Batches:
    """As `job.batches`, but new processes raise if the members' batches or options differ."""

    def require_same(checksum: int, complaint: str) -> None:
        found = Collective.of(groups).maxima("try a new process", lambda: [checksum, -checksum])
        most, negated = map(max, found)
        if is_new and most != -negated:
            raise ConfigError(f"This process cannot join the run, because {complaint}")

    def batches(step: int) -> Any:
        batch = job.batches(step)
        require_same(
            _checksum(batch),
            f"batches({step}) differs between the ranks. Make the batch from the step alone, and "
            "not from an iterator or a seed of this process's own.",
        )
        for name, kind in (("temperature", float), ("entropy", bool), ("reduction", str)):
            value = kind(job.step_options[name])
            require_same(
                zlib.crc32(str(value).encode()),
                f"{name} is {value!r} here, and differs on other ranks. Pass the same to train.",
            )
        return batch

    return batches


def _checksum(value: object, start: int = 0) -> int:
    """Of the integer tensors, such as tokens. Floats may round otherwise on another machine."""
    if isinstance(value, Mapping):
        value = [value[key] for key in sorted(value, key=str)]
    if isinstance(value, list | tuple):
        # Replicas get different parts from pack, which has compared the samples itself.
        if lacks_samples(value) or (len(value) == 1 and is_packed(value[0])):
            return start
        for each in value:
            start = _checksum(each, start)
    elif isinstance(value, torch.Tensor) and not value.is_floating_point():
        return zlib.crc32(value.cpu().numpy().tobytes(), start)
    return start
