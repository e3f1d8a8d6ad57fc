"""`groups.rng`."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import attrs
import torch

from pgkit.arguments import as_flag, as_int, require_whole_weights
from pgkit.emulation import cpu
from pgkit.errors import ConfigError, did_you_mean
from pgkit.layout import Layout
from pgkit.rng.live import Parked, generator_of, make_live
from pgkit.rng.seeds import stream_seeds
from pgkit.upstream.megatron import rng_tracker
from pgkit.upstream.megatron.rng_tracker import tracker_names

_FORMAT_VERSION = 1
_in_use: "StreamState | None" = None


@attrs.define(eq=False)
class StreamState:
    """The inside of `RandomStreams`. `adopted` is a seed that came from `torch.manual_seed`."""

    parked: Parked | None = None
    seed: int = 0
    vary_across_replicas: bool = False
    adopted: int | None = None


def use(state: StreamState | None) -> StreamState | None:
    """Make these streams the ones that code draws from. Returns those it replaces."""
    global _in_use
    previous, _in_use = _in_use, state
    make_live(state.parked if state else None)
    return previous


class RandomStreams:
    """One rank's random streams, as `groups.rng`.

    Once seeded, they are what torch and Megatron draw from inside `groups.activate()`, and the
    process's own generators are left alone. Until then, this object stands for the process's
    generators and Megatron's global tracker.
    """

    def __init__(
        self, layout: Callable[[], Layout], rank: int, device: torch.device, state: StreamState
    ) -> None:
        self._layout, self._rank, self._device, self._state = layout, rank, device, state

    @property
    def seeded(self) -> bool:
        """Whether these streams are the collection's own."""
        return self._state.parked is not None

    @property
    def initial_seed(self) -> int:
        """The seed given to `seed` or, before that, to the process's generator."""
        if self.seeded:
            return self._state.seed
        with self._using():
            return generator_of(self._device).initial_seed()

    def seed(self, seed: int, *, iteration: int = 0, vary_across_replicas: bool = False) -> None:
        """Start every stream afresh. All members pass the same arguments.

        Args:
            seed: Any int.
            iteration: Gives other streams from the same seed, for a run that resumes there.
            vary_across_replicas: Give data- and context-parallel replicas different streams, so
                different dropout masks. Weights must then come from `get_model`, or be broadcast.
        """
        seed, iteration = as_int("seed", seed), as_int("iteration", iteration)
        vary_across_replicas = as_flag("vary_across_replicas", vary_across_replicas)
        layout = self._layout()
        require_whole_weights(layout.gtp_remat, layout.expt_gtp_remat)
        seeds = stream_seeds(layout, self._rank, seed, iteration, vary_across_replicas)

        def start(name: str, device: torch.device) -> torch.Tensor:
            return torch.Generator(device).manual_seed(seeds[name]).get_state()

        states = {name: start(name, gen.device) for name, gen in self._generators().items()}
        tracked = {key: start(name, self._device) for name, key in tracker_names().items()}
        self._own(seed, vary_across_replicas, states, tracked)
        self._state.adopted = None

    @contextlib.contextmanager
    def fork(self, name: str = "tensor-parallel") -> Iterator[None]:
        """Draw from one named stream inside the block, on the collection's device.

        Args:
            name: `"data-parallel"`, `"tensor-parallel"` or `"expert"`, or Megatron's name for one.
        """
        with self._using():
            tracker = rng_tracker.live_tracker()
            if tracker is None or not tracker.get_states():
                raise ConfigError("The streams are not seeded. Call groups.rng.seed(...) first.")
            key = tracker_names().get(name, name)
            if key not in tracker.get_states():
                raise ConfigError(
                    f"{name!r} is not a stream.{did_you_mean(name, tracker_names())} "
                    f"The streams are {', '.join(tracker_names())}."
                )
            was_on = cpu.switch(self._device.type == "cpu")
            try:
                with tracker.fork(key):
                    yield
            finally:
                cpu.switch(was_on)

    def state_dict(self) -> dict[str, Any]:
        """This rank's streams as they stand, in plain values and CPU tensors."""
        with self._using():
            tracker = rng_tracker.live_tracker()
            tracked = tracker.get_states() if tracker else {}
            return {
                "version": _FORMAT_VERSION,
                "device": self._device.type,
                "seeded": self.seeded,
                "seed": self.initial_seed,
                "vary_across_replicas": self._state.vary_across_replicas,
                "generators": {name: gen.get_state() for name, gen in self._generators().items()},
                "tracker": {
                    # A tracker made for CUDA graphs holds generators.
                    key: state.get_state() if isinstance(state, torch.Generator) else state.clone()
                    for key, state in tracked.items()
                },
            }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go back to what `state_dict` returned, on the same kind of device."""
        version = state.get("version") if isinstance(state, Mapping) else None
        if version != _FORMAT_VERSION:
            raise ConfigError(
                f"The RNG state has format version {version!r}, not {_FORMAT_VERSION}. "
                "Pass the result of groups.rng.state_dict()."
            )
        if state["device"] != self._device.type:
            raise ConfigError(
                f"The RNG state is from {state['device']}, and this collection is on "
                f"{self._device.type}. Call groups.rng.seed({state['seed']}) instead."
            )
        states = {name: value.clone() for name, value in state["generators"].items()}
        tracked = {key: value.clone() for key, value in state["tracker"].items()}
        if state["seeded"] or self.seeded:
            self._own(state["seed"], state["vary_across_replicas"], states, tracked)
            return
        with self._using():
            for name, generator in self._generators().items():
                generator.set_state(states[name])
            if tracked:
                rng_tracker.load_live_tracker(tracked)

    def _generators(self) -> dict[str, torch.Generator]:
        generators = {"default": generator_of(self._device)}
        if self._device.type != "cpu":
            generators["host"] = torch.default_generator  # Megatron draws router weights there
        return generators

    def _own(
        self,
        seed: int,
        vary_across_replicas: bool,
        states: Mapping[str, torch.Tensor],
        tracked: dict[str, torch.Tensor],
    ) -> None:
        # One tracker for good: Transformer Engine's attention keeps the one that it was built with.
        tracker = self._state.parked.tracker if self._state.parked else rng_tracker.new_tracker()
        tracker.set_states(tracked)
        self._state.seed, self._state.vary_across_replicas = seed, vary_across_replicas
        self._state.parked = Parked(
            {g: states[name] for name, g in self._generators().items()}, tracker
        )
        use(_in_use)

    @contextlib.contextmanager
    def _using(self) -> Iterator[None]:
        previous = use(self._state)
        try:
            yield
        finally:
            use(previous)
