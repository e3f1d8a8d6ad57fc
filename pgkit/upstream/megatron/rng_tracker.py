"""Megatron's one global RNG tracker."""

from megatron.core.tensor_parallel import random as megatron_random
from megatron.core.tensor_parallel.random import CudaRNGStatesTracker

from pgkit.upstream.patches import Patch, Scope, under

_STREAMS = {
    "data-parallel": "_DATA_PARALLEL_RNG_TRACKER_NAME",
    "tensor-parallel": "_MODEL_PARALLEL_RNG_TRACKER_NAME",
    "expert": "_EXPERT_PARALLEL_RNG_TRACKER_NAME",
}
_TRACKER = Patch(
    "rng_tracker",
    "glue",
    Scope.COLLECTION,
    "Swaps in the collection's RNG tracker once it is seeded, since Megatron reads a global one.",
    under(
        ".tensor_parallel.random:", "_CUDA_RNG_STATE_TRACKER", "_CUDA_RNG_STATE_TRACKER_INITIALIZED"
    ),
    uses=under(".tensor_parallel.random:", *_STREAMS.values()),
)


def tracker_names() -> dict[str, str]:
    """Megatron's name for each stream."""
    _TRACKER.require()
    return {stream: getattr(megatron_random, name) for stream, name in _STREAMS.items()}


def new_tracker() -> CudaRNGStatesTracker:
    _TRACKER.require()
    return CudaRNGStatesTracker()


def live_tracker() -> CudaRNGStatesTracker:
    """The global tracker, or `None`. Megatron's own getter would make one."""
    return megatron_random._CUDA_RNG_STATE_TRACKER


def set_live_tracker(tracker: CudaRNGStatesTracker) -> None:
    megatron_random._CUDA_RNG_STATE_TRACKER = tracker
    megatron_random._CUDA_RNG_STATE_TRACKER_INITIALIZED = tracker is not None


def load_live_tracker(states: dict[str, object]) -> None:
    tracker = megatron_random.get_cuda_rng_tracker()
    for_graphs = megatron_random.is_graph_safe_cuda_rng_tracker(tracker)
    convert = megatron_random.convert_cuda_rng_state
    tracker.set_states({name: convert(state, for_graphs) for name, state in states.items()})
