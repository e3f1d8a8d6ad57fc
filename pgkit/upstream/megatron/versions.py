"""What is installed."""

from megatron.core.extensions import transformer_engine as engine
from megatron.core.package_info import MAJOR, MINOR

MEGATRON: tuple[int, int] = (MAJOR, MINOR)


def has_transformer_engine() -> bool:
    """Megatron's own finding, since a package that is there may still fail to import.

    Don't keep the answer: with no GPU, it is true inside `replace_mpu()`.
    """
    return bool(engine.HAVE_TE)
