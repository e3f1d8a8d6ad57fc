"""What is installed."""

from megatron.core.extensions.transformer_engine import HAVE_TE
from megatron.core.package_info import MAJOR, MINOR

MEGATRON: tuple[int, int] = (MAJOR, MINOR)
# Megatron's own finding: a package that is there may still fail to import.
HAS_TRANSFORMER_ENGINE: bool = HAVE_TE
