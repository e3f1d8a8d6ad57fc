"""Recomputing and offloading activations, and the random streams that a recomputation repeats."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor

from pgkit.emulation.engine.base import refuse

_newest_states: dict[str, Any] = {}


def get_all_rng_states() -> dict[str, Any]:
    """The states of the tracker that was set last."""
    return _newest_states


def set_all_rng_states(states: dict[str, Any]) -> None:
    global _newest_states
    _newest_states = states


class CudaRNGStatesTracker:
    """Named random streams. A state is a tensor, or a generator that Megatron made from one."""

    def __init__(self) -> None:
        self.states_: dict[str, Any] = {}
        self.seeds_: set[int] = set()

    def reset(self) -> None:
        self.states_, self.seeds_ = {}, set()

    def get_states(self) -> dict[str, Any]:
        return dict(self.states_)

    def set_states(self, states: dict[str, Any]) -> None:
        self.states_ = states
        set_all_rng_states(states)

    def add(self, name: str, seed: int) -> None:
        if name in self.states_ or seed in self.seeds_:
            raise RuntimeError(f"The tracker already has the stream {name!r} or the seed {seed}.")
        self.seeds_.add(seed)
        before = torch.cuda.get_rng_state()
        torch.cuda.manual_seed(seed)
        self.states_[name] = torch.cuda.get_rng_state()
        torch.cuda.set_rng_state(before)
        set_all_rng_states(self.states_)

    @contextlib.contextmanager
    def fork(self, name: str = "model-parallel-rng") -> Iterator[None]:
        state, before = self.states_[name], torch.cuda.get_rng_state()
        torch.cuda.set_rng_state(state if isinstance(state, Tensor) else state.get_state())
        try:
            yield
        finally:
            self.states_[name] = torch.cuda.get_rng_state()
            torch.cuda.set_rng_state(before)


def checkpoint(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """torch's `checkpoint`, which here also repeats the streams of `get_rng_state_tracker`."""
    for about_memory in ("distribute_saved_activations", "tp_group", "determinism_check", "debug"):
        kwargs.pop(about_memory, None)
    reentrant = kwargs.pop("use_reentrant", True)
    get_tracker = kwargs.pop("get_rng_state_tracker", None)
    forward, again = kwargs.pop("context_fn", torch.utils.checkpoint.noop_context_fn)()
    states = get_tracker().get_states() if get_tracker else {}
    has_run = False

    def run(*inputs: object) -> object:
        nonlocal has_run
        with contextlib.ExitStack() as stack:
            stack.enter_context(again if has_run else forward)
            if has_run and get_tracker:
                stack.callback(get_tracker().set_states, get_tracker().get_states())
                get_tracker().set_states(dict(states))
            has_run = True
            return function(*inputs, **kwargs)

    return torch.utils.checkpoint.checkpoint(run, *args, use_reentrant=reentrant)


@contextlib.contextmanager
def activation_recompute_forward(
    activation_recompute: bool = False, recompute_phase: bool = False
) -> Iterator[None]:
    """The library only tells its FP8 layers which pass this is."""
    yield


def get_cpu_offload_context(
    enabled: bool = False,
    num_layers: int | None = 1,
    model_layers: int = 1,
    offload_activations: bool = True,
    offload_weights: bool = False,
    double_buffering: bool = False,
    manual_synchronization: bool = False,
    retain_pinned_cpu_buffers: bool = False,
    offload_stream: object = None,
) -> tuple[Any, ...]:
    """Megatron's block asks for this even when it offloads nothing."""
    refuse("get_cpu_offload_context", cpu_offloading=bool(enabled))
    idle = contextlib.nullcontext(), lambda tensor: tensor
    return (*idle, None) if manual_synchronization else idle
