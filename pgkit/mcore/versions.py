"""What is installed."""

from importlib.util import find_spec

from megatron.core.package_info import MAJOR, MINOR

MEGATRON: tuple[int, int] = (MAJOR, MINOR)
HAS_TRANSFORMER_ENGINE = find_spec("transformer_engine") is not None
