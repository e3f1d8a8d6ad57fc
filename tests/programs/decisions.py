"""What Megatron's modules decided at import, in a form that two processes can compare.

`python -m tests.programs.decisions` reads the names of modules, imports them with Transformer
Engine there from the start, and prints that form.
"""

import json
import sys
from importlib import import_module
from types import FunctionType, ModuleType
from unittest.mock import Mock


def loaded():
    return [name for name in sys.modules if name.startswith("megatron.")]


def decisions(modules):
    return {
        f"{module}:{name}": described(value)
        for module in modules
        for name, value in vars(sys.modules[module]).items()
        if not (name.startswith("__") or name == "_te_version" or is_part(value))
    }


def is_part(value):
    """A package has an attribute for each of its modules that happens to be imported."""
    return isinstance(value, ModuleType) and value.__name__.startswith("megatron.")


def described(value):
    if isinstance(value, Mock):
        return "mock"
    if isinstance(value, type):
        return [f"{kind.__module__}.{kind.__qualname__}" for kind in value.__mro__]
    if isinstance(value, FunctionType):
        return f"{value.__module__}.{value.__qualname__}, line {value.__code__.co_firstlineno}"
    if isinstance(value, tuple):
        return [described(each) for each in value]
    return value if isinstance(value, bool | None) else type(value).__name__


if __name__ == "__main__":
    from pgkit.emulation.engine import supply

    supply.install()
    for module in ["pgkit.upstream.megatron", *(names := json.load(sys.stdin))]:
        import_module(module)
    print(json.dumps(decisions(names)))
