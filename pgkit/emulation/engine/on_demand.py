"""Supply Transformer Engine on a CPU when it is first imported.

Importing this does not load torch, so a process that has no use for the library pays nothing.
"""

import sys
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType

PACKAGES = ("transformer_engine", "transformer_engine_torch")


def supply_on_demand() -> None:
    """For the rest of this process."""
    if sys.modules.keys().isdisjoint(("megatron.core", *PACKAGES)):
        sys.meta_path.insert(0, _Importer())
    else:  # a forkserver has imported it
        _supply()


def _supply() -> None:
    from pgkit.emulation.engine.supply import supply

    supply()


class _Importer(Loader):
    def find_spec(self, name: str, *args: object, **kwargs: object) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in PACKAGES else None

    def exec_module(self, module: ModuleType) -> None:
        """An import gives what this leaves in `sys.modules`."""
        sys.meta_path.remove(self)
        _supply()
