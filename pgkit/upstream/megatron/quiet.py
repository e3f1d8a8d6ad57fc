"""Silence the upstream warnings that a correct program gets, and can do nothing about."""

import contextlib
import logging
import warnings
from collections.abc import Iterator

# Each is the start of a message. `pgkit doctor` says which optional packages are missing.
_ON_IMPORT = (
    r"(Transformer Engine and Apex are|Apex is|absl\.logging is) not installed",
    "MimoModelConfig is experimental",
)
_IN_USE = (
    *_ON_IMPORT,  # Megatron imports some of its modules late
    "full scope is deprecated",  # of the config's own default
    "SequentialMLP is deprecated",  # the only experts that need no Transformer Engine
    "`sequence_parallel` is set to `True`, but",  # of experts that are not split
    r"The \.grad attribute of a Tensor that is not a leaf",  # of the optimizer's own shards
    # Megatron makes these calls, and torch blames its own wrapper.
    r"`torch\.distributed\.(reduce_scatter_tensor|all_gather_into_tensor)` is deprecated",
)
_ON_A_CPU = ("When using (sequence parallelism|async grad allreduce) it is recommended",)
_SOURCES = r"megatron\.|pgkit\.(upstream|emulation|models|training)|torch\.distributed\.c10d_logger"
_LOGGED = ("No CUDA runtime is found", "GPTModel IS DEPRECATED")


def _worth_logging(record: logging.LogRecord) -> bool:
    return not str(record.msg).startswith(_LOGGED)


@contextlib.contextmanager
def while_importing() -> Iterator[None]:
    """`warnings.catch_warnings` would also drop the filters that the imported modules add."""
    warnings.filterwarnings("ignore", "|".join(_ON_IMPORT), module=_SOURCES)
    ours, log = warnings.filters[0], logging.getLogger("torch.utils.cpp_extension")
    log.addFilter(_worth_logging)
    try:
        yield
    finally:
        log.removeFilter(_worth_logging)
        warnings.filters.remove(ours)  # type: ignore[attr-defined]


def from_now_on(*, on_cpu: bool) -> None:
    """Not only inside `activate()`, since programs make their configs outside it."""
    warnings.filterwarnings("ignore", "|".join(_IN_USE + _ON_A_CPU * on_cpu), module=_SOURCES)
    logging.getLogger("megatron.core.models.gpt.gpt_model").addFilter(_worth_logging)
