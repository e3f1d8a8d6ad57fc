"""Make Transformer Engine on a CPU importable under the library's name.

Importing this loads neither Megatron nor the layers, so `pgkit run` can act before Megatron does.
"""

import contextlib
import functools
import importlib.metadata
import os
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType, SimpleNamespace

import torch

from pgkit.emulation.engine import rerun
from pgkit.emulation.engine.lacking import refuse_attribute
from pgkit.emulation.engine.on_demand import PACKAGES
from pgkit.upstream.patches import Scope, editing, find

VERSION = "2.21.0"
_state = SimpleNamespace(supplied=False)


def is_supplied() -> bool:
    """Whether Megatron's Transformer Engine is, at this moment, the one for a CPU."""
    return bool(_state.supplied)


def engine_runs_on(device: torch.device) -> bool:
    """Whether Megatron has a Transformer Engine that takes this device's tensors."""
    installed = find(".extensions.transformer_engine:HAVE_TE")
    return bool(installed) and (device.type == "cuda" or is_supplied())


def supply() -> None:
    """For a process with no GPU. It replaces a real library, whose kernels could not run."""
    _take_from_sys_modules()
    install()
    _state.supplied = True
    transformer_engine_on_a_cpu()


@contextlib.contextmanager
def supplied() -> Iterator[None]:
    """`supply()`, until the block ends."""
    if _state.supplied:
        yield
        return
    real = _take_from_sys_modules()
    try:
        supply()
        yield
    finally:
        _state.supplied = False
        _take_from_sys_modules()
        sys.modules.update(real)
        sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not _Metadata]
        transformer_engine_on_a_cpu()


def install() -> None:
    """Make it importable in this process. Before Megatron's import, that is all that it takes."""
    sys.modules.update(_modules())
    sys.meta_path.insert(0, _Metadata)


@editing("emulation", Scope.NO_GPU, where_present=(".utils:_te_version",))
def transformer_engine_on_a_cpu() -> None:
    """Puts layers in plain torch in `sys.modules` as `transformer_engine`. If Megatron is imported
    already, its top-level statements that depend on that library are run again, and it forgets the
    library's version. PEFT looks for the library again too."""
    if utils := sys.modules.get("megatron.core.utils"):
        vars(utils)["_te_version"] = None
    rerun.decide_again(warn=is_supplied())
    _have_peft_look_again()


def _have_peft_look_again() -> None:
    """PEFT keeps its finding, and its LoRA imports the library only if it was there at first."""
    for name in ("is_te_available", "is_te_pytorch_available"):
        if probe := getattr(sys.modules.get("peft.import_utils"), name, None):
            probe.cache_clear()
    if (lora := sys.modules.get("peft.tuners.lora.te")) and PACKAGES[0] in sys.modules:
        vars(lora)["te"] = sys.modules[PACKAGES[0]]


def _take_from_sys_modules() -> dict[str, ModuleType]:
    names = [name for name in sys.modules if name.partition(".")[0] in PACKAGES]
    return {name: sys.modules.pop(name) for name in names}


@functools.cache
def _modules() -> dict[str, ModuleType]:
    from pgkit.emulation.engine import names

    modules: dict[str, ModuleType] = {}

    def module_at(path: str) -> ModuleType:
        if path not in modules:
            module = modules[path] = ModuleType(path)
            module.__spec__ = ModuleSpec(path, None, origin=names.__file__, is_package=True)
            module.__file__, module.__path__ = names.__file__, []
            vars(module)["__getattr__"] = functools.partial(refuse_attribute, path)
            parent, _, name = path.rpartition(".")
            if parent:
                setattr(module_at(parent), name, module)
        return modules[path]

    for path, members in names.NAMES.items():
        vars(module_at(path)).update(members)
    vars(modules[PACKAGES[0]])["__version__"] = VERSION
    return modules


class _Distribution(importlib.metadata.Distribution):
    def read_text(self, filename: str) -> str | None:
        return f"Name: transformer_engine\nVersion: {VERSION}\n" if filename == "METADATA" else None

    def locate_file(self, path: str | os.PathLike[str]) -> Path:
        return Path(__file__).parent / path


class _Metadata:
    """Answers `importlib.metadata` when it is asked by name, so that no list of packages has it."""

    @staticmethod
    def find_spec(*args: object, **kwargs: object) -> None:
        return None

    @staticmethod
    def find_distributions(context: object = None) -> list[_Distribution]:
        name = str(getattr(context, "name", "")).lower().replace("-", "_")
        return [_Distribution()] if name in PACKAGES else []
