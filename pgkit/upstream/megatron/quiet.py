"""Silence the upstream warnings that a correct program gets, and can do nothing about."""

import contextlib
import logging
import warnings
from collections.abc import Iterator

from pgkit.upstream.patches import Scope, editing, find

# Each is the start of a message. `pgkit doctor` says which optional packages are missing.
_ON_IMPORT = (
    r"(Transformer Engine and Apex are|Apex is|absl\.logging is) not installed",
    "MimoModelConfig is experimental",
)
_IN_USE = (
    *_ON_IMPORT,  # Megatron imports some of its modules late
    "`sequence_parallel` is set to `True`, but",  # of experts that are not split
    r"The \.grad attribute of a Tensor that is not a leaf",  # of the optimizer's own shards
    # Megatron makes these calls, and torch blames its own wrapper.
    r"`torch\.distributed\.(reduce_scatter_tensor|all_gather_into_tensor)` is deprecated",
)
_ON_A_CPU = (
    "When using (sequence parallelism|async grad allreduce) it is recommended",
    "'pin_memory' argument is set as true",
)
_SOURCES = r"megatron\.|pgkit\.(upstream|emulation|models|training)|torch\.distributed\.c10d_logger"


def _worth_logging(record: logging.LogRecord) -> bool:
    return not str(record.msg).startswith("No CUDA runtime is found")


class _DeprecationOnce(logging.Filter):
    """Megatron says that `GPTModel` is deprecated for each one that is built."""

    seen = False

    def filter(self, record: logging.LogRecord) -> bool:
        if not str(record.msg).startswith("GPTModel IS DEPRECATED"):
            return True
        repeated, self.seen = self.seen, True
        return not repeated


_ONCE = _DeprecationOnce()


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


@editing("glue", Scope.PROCESS)
def hide_warnings(*, on_cpu: bool) -> None:
    """Hides the warnings that a correct program gets and can do nothing about, and the repeats of
    `GPTModel`'s deprecation."""
    hidden = [*_IN_USE, *(_ON_A_CPU if on_cpu else ())]
    config = find(".transformer:TransformerConfig")
    if "full" in (getattr(config, f"cuda_graph_{name}", None) for name in ("scope", "modules")):
        hidden.append("full scope is deprecated")  # it is the config's own default
    if on_cpu or not find(".extensions.transformer_engine:HAVE_TE"):
        hidden.append("SequentialMLP is deprecated")  # no other experts can run
    warnings.filterwarnings("ignore", "|".join(hidden), module=_SOURCES)
    logging.getLogger("megatron.core.models.gpt.gpt_model").addFilter(_ONCE)
