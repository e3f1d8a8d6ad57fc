"""Swap a collection's random state in and out of torch's generators and Megatron's tracker."""

import attrs
import torch
from megatron.core.tensor_parallel.random import CudaRNGStatesTracker

from pgkit.upstream.megatron import rng_tracker


@attrs.define(eq=False)
class Parked:
    """Generator states and a tracker. They are out of date while this object is the live one."""

    states: dict[torch.Generator, torch.Tensor] = attrs.Factory(dict)
    tracker: CudaRNGStatesTracker = None


_process = Parked()
_live = _process


def generator_of(device: torch.device) -> torch.Generator:
    if device.type == "cpu":
        return torch.default_generator
    torch.cuda.init()
    return torch.cuda.default_generators[device.index]


def make_live(streams: Parked | None) -> None:
    """Park the live streams and bring in `streams`; `None` stands for the process's own."""
    global _live
    target = streams or _process
    if target is _live:
        return
    # Go through the process's own streams, because two collections may use different generators.
    if _live is not _process:
        _swap(_live, _process, generators_of=_live)
        _live = _process
    if target is not _process:
        _swap(_process, target, generators_of=target)
        _live = target


def _swap(leaving: Parked, coming: Parked, generators_of: Parked) -> None:
    for generator in generators_of.states:
        leaving.states[generator] = generator.get_state()
        generator.set_state(coming.states[generator])
    leaving.tracker = rng_tracker.live_tracker()
    rng_tracker.set_live_tracker(coming.tracker)
