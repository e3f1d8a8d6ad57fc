"""What is installed."""

from megatron.core.extensions import transformer_engine as engine
from megatron.core.package_info import MAJOR, MINOR

MEGATRON: tuple[int, int] = (MAJOR, MINOR)


def has_transformer_engine() -> bool:
    """Megatron's own finding, since a package that is there may still fail to import.

    Don't keep the answer: with no GPU, it is true inside `replace_mpu()`.
    """
    return bool(engine.HAVE_TE)


def is_from_transformer_engine(kind: type) -> bool:
    """Whether the class is the library's, or that of pgkit's version of it for a CPU."""
    return kind.__module__.startswith(("transformer_engine.", "pgkit.emulation.engine."))
