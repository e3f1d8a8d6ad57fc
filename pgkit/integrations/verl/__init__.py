"""An engine for verl. verl imports this through its `verl.plugins` entry point."""

import pgkit.upstream.megatron  # noqa: F401
from pgkit.integrations.verl import hydra, platform

hydra.add_configs()
platform.supply_cpu_platform()  # before verl's engines are imported, which ask for the platform

from pgkit.integrations.verl.engine import Engine  # noqa: E402
from pgkit.integrations.verl.settings import EngineConfig  # noqa: E402

__all__ = ["Engine", "EngineConfig"]
