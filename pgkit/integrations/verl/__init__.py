"""An engine for verl. verl imports this through its `verl.plugins` entry point.

Every process that imports verl does so. Megatron is loaded only when a config names the engine.
"""

from typing import TYPE_CHECKING

from pgkit.errors import import_late
from pgkit.integrations.verl import balancing, hydra, platform

if TYPE_CHECKING:
    from pgkit.integrations.verl.config import EngineConfig
    from pgkit.integrations.verl.engine import Engine

__all__ = ["Engine", "EngineConfig"]

hydra.add_configs()
balancing.balance_by_prompt()
platform.supply_cpu_platform()  # before verl's engines are imported, which ask for the platform

if not TYPE_CHECKING:
    _MODULES = {"Engine": "engine", "EngineConfig": "config"}

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return import_late(f"{__name__}.{_MODULES[name]}", name)
