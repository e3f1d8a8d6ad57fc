"""Megatron's one global RNG tracker."""

from megatron.core.tensor_parallel import random as megatron_random
from megatron.core.tensor_parallel.random import CudaRNGStatesTracker

TRACKER_NAMES = {
    "data-parallel": megatron_random._DATA_PARALLEL_RNG_TRACKER_NAME,
    "tensor-parallel": megatron_random._MODEL_PARALLEL_RNG_TRACKER_NAME,
    "expert": megatron_random._EXPERT_PARALLEL_RNG_TRACKER_NAME,
}


def new_tracker() -> CudaRNGStatesTracker:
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
