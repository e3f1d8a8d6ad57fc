"""An engine for verl. verl imports this through its `verl.plugins` entry point."""

import pgkit._core.compat.megatron  # noqa: F401
from pgkit.integrations.verl import _hydra, _platform

_hydra.add_configs()
_platform.supply_cpu_platform()  # before verl's engines are imported, which ask for the platform

from pgkit.integrations.verl._engine import Engine  # noqa: E402
from pgkit.integrations.verl._settings import EngineConfig  # noqa: E402

__all__ = ["Engine", "EngineConfig"]
