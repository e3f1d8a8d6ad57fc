"""Read from a thread's code whether it could ever call a collective, as a heartbeat cannot.

It follows each name in the program's code to what it means, and each object to what it holds.
Whatever it does not know may call one.
"""

import dis
import gc
import logging
import sys
import threading
from collections.abc import Iterator
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType

from torch import Tensor

from pgkit.runner import stacks

_MOST_OBJECTS = 20_000
_QUIET = (*stacks.BYSTANDERS, "tqdm", "psutil", "requests", "torch.cuda")
_QUESTIONS = {"get_rank", "get_world_size", "is_initialized", "is_available"}  # torch.distributed's
_OPAQUE = {"backward", "getattr", "globals", "eval", "exec", "import_module", "loads", "recv"}
_NOT_CALLED = {"__init__", "__new__", "__dict__", "__weakref__", "__annotations__"}
_PLAIN = (str, bytes, int, float, Tensor, logging.Logger, logging.Handler)


def is_harmless(stack: stacks.Stack) -> bool:
    if stack[-1][0].f_code.co_qualname != "Thread._bootstrap":
        return False
    names: set[str] = set()
    roots: list[object] = []
    for frame, _ in stack:
        module = str(frame.f_globals.get("__name__"))
        if stacks.is_users(frame):
            own = set(_names_in(frame.f_code))
            names |= own
            roots += [frame.f_globals[name] for name in own if name in frame.f_globals]
        elif not _is_quiet(module):
            return False
        roots += frame.f_locals.values()
    # An attribute may be reached by a name that only turns up later, so go on until none does.
    while True:
        known = len(names)
        if not _all_harmless(roots, names):
            return False
        if len(names) == known:
            return names.isdisjoint(_OPAQUE)


def _all_harmless(roots: list[object], names: set[str]) -> bool:
    """It adds the names of the functions that it meets."""
    seen: dict[int, object] = {}
    left = list(roots)
    while left:
        if id(each := left.pop()) not in seen:
            seen[id(each)] = each
            if (held := _held_by(each, names)) is None or len(seen) > _MOST_OBJECTS:
                return False
            left += held
    return True


def _held_by(value: object, names: set[str]) -> list[object] | None:
    """What code with these `names` can get from `value`. `None` if that is not known."""
    kind = type(value)
    if issubclass(kind, _PLAIN):
        return []
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, ModuleType):
        return [] if _is_quiet(value.__name__) else _attributes(value, names)
    if isinstance(value, FunctionType | BuiltinFunctionType):
        return _held_by_function(value, names)
    home = (value if isinstance(value, type) else kind).__module__
    if stacks.is_in(home, _QUIET):
        return []
    if not _is_quiet(home):
        if not stacks.is_users_module(home):
            return None
        bases = value.__mro__ if isinstance(value, type) else kind.__mro__
        own = [base for base in bases if not _is_quiet(base.__module__)]
        # Python itself calls the special methods, and `threading` calls run.
        special = {name for base in own for name in vars(base) if name.startswith("__")}
        wanted = names | {"run"} | special - _NOT_CALLED
        methods = [each for base in own for each in _attributes(base, wanted)]
        return [*own, *methods, *([] if isinstance(value, type) else _contents(value))]
    return [] if isinstance(value, type) else _contents(value)


def _contents(value: object) -> list[object]:
    if isinstance(value, threading.Thread):
        return [each for name, each in list(vars(value).items()) if name != "_stderr"]
    return gc.get_referents(value)


def _held_by_function(
    function: FunctionType | BuiltinFunctionType, names: set[str]
) -> list[object] | None:
    if isinstance(function, BuiltinFunctionType):  # perhaps a method
        return [function.__self__] if _is_quiet(function.__module__ or "builtins") else None
    home = str(function.__module__)
    if _is_quiet(home) or (home.startswith("torch.") and function.__name__ in _QUESTIONS):
        return []
    if not stacks.is_users_module(home):
        return None
    names |= (own := set(_names_in(function.__code__)))
    meant = [function.__globals__[name] for name in own if name in function.__globals__]
    return [*meant, function.__closure__, function.__defaults__, function.__kwdefaults__]


def _attributes(owner: object, names: set[str]) -> list[object]:
    """Without running any code of the owner's."""
    own = vars(owner)
    return [own[name] for name in names if name in own]


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    imported = (each.argval for each in dis.get_instructions(code) if each.opname == "IMPORT_NAME")
    if not all(map(_is_quiet, imported)):
        yield "import_module"
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _is_quiet(module: str) -> bool:
    return module.partition(".")[0] in sys.stdlib_module_names or stacks.is_in(module, _QUIET)
