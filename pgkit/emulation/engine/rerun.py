"""Have Megatron decide again, after its import, whether Transformer Engine is there.

Megatron decides in top-level statements, such as `try: import transformer_engine` and
`if HAVE_TE: class ...`. Those that import the library are run again, then those that read a name
which changed, and so on through its modules. All other classes and functions stay the same objects.
"""

import __future__

import ast
import contextlib
import gc
import importlib.util
import itertools
import logging
import sys
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType

import attrs

_Name = tuple[str, str]  # a module, and a name in it
_LIBRARY = "transformer_engine"
_IMPORT_OF_THE_LIBRARY: _Name = ("", _LIBRARY)
_ABSENT = object()
_MOST_SWEEPS = 8  # two or three are enough, unless statements read each other's names
_log = logging.getLogger("pgkit")

# For each module that has been looked at, the values that it had before the last call.
_set_aside: dict[ModuleType, dict[str, object]] = {}


def decide_again(*, warn: bool) -> None:
    """Call it each time that the library comes or goes. A module is read only the first time.

    Statements that fail leave their names as they were, with a warning if `warn`.
    """
    changed_at = {_IMPORT_OF_THE_LIBRARY: 1}
    for module, values in _set_aside.items():
        _set_aside[module] = before = _exchange(module, values)
        changed_at |= dict.fromkeys(_differing(module, before), 1)
    unread = {}
    for name, module in list(sys.modules.items()):  # a module comes after those that it imports
        if name.startswith("megatron.") and module not in _set_aside and (code := _code(module)):
            unread[module], _set_aside[module] = code, {}
    # Megatron would warn that the library is not installed.
    with warnings.catch_warnings(action="ignore"), _without_collection():
        definitions = _run_until_settled(unread, changed_at)
    for each in definitions:
        if each.error and warn:
            _log.warning(
                "pgkit: %s cannot take Transformer Engine on a CPU after its import (%r).",
                each.module.__name__,
                each.error,
            )


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """Collecting garbage among the syntax trees would take a third of the time."""
    with contextlib.ExitStack() as afterwards:
        if gc.isenabled():
            afterwards.callback(gc.enable)
        gc.disable()
        yield


@attrs.define(eq=False)
class _Definition:
    """All top-level statements that set some names of a module, and what they depend on."""

    module: ModuleType
    code: CodeType
    statements: list[ast.stmt]
    sets: set[str]
    reads: set[_Name]
    ran_at: int = 0
    error: Exception | None = None

    def run(self) -> list[_Name]:
        """Returns the names that changed."""
        flags = self.code.co_flags & __future__.annotations.compiler_flag
        source = ast.Module(sorted(self.statements, key=lambda each: each.lineno), [])
        before = _exchange(self.module, dict.fromkeys(self.sets, _ABSENT))
        _set_aside[self.module] = before | _set_aside[self.module]
        try:
            exec(compile(source, self.code.co_filename, "exec", flags, True), vars(self.module))
            self.error = None
        except Exception as error:
            self.error = error
            _exchange(self.module, before)
        return _differing(self.module, before)


def _run_until_settled(
    modules: dict[ModuleType, CodeType], changed_at: dict[_Name, int]
) -> Iterable[_Definition]:
    clock = itertools.count(2)
    parsed: dict[ModuleType, list[_Definition]] = {}
    words = {name for _, name in changed_at}
    for _ in range(_MOST_SWEEPS):
        began = len(changed_at), max(changed_at.values())
        for module, code in modules.items():
            if module not in parsed and _may_read(code, words):
                parsed[module] = _definitions(module, code)
            for each in parsed.get(module, ()):
                if any(changed_at.get(name, 0) > each.ran_at for name in each.reads):
                    each.ran_at, changed = next(clock), each.run()
                    changed_at |= dict.fromkeys(changed, each.ran_at)
                    words.update(name for _, name in changed)
        if began == (len(changed_at), max(changed_at.values())):
            break
    return itertools.chain(*parsed.values())


def _may_read(code: CodeType, words: set[str]) -> bool:
    """Parsing is slow, and a compiled module lists the names at its top level."""
    imports_all = ("*",) in code.co_consts
    return imports_all or any(name in words or name.startswith(_LIBRARY) for name in code.co_names)


def _code(module: ModuleType) -> CodeType | None:
    """`None` for a namespace, a compiled extension, and a module that is still being imported."""
    spec = getattr(module, "__spec__", None)
    if not spec or not str(spec.origin).endswith(".py") or getattr(spec, "_initializing", False):
        return None
    code: CodeType | None = spec.loader.get_code(spec.name)
    return code


def _exchange(module: ModuleType, values: dict[str, object]) -> dict[str, object]:
    own = vars(module)
    before = {name: own.pop(name, _ABSENT) for name in values}
    own.update((name, value) for name, value in values.items() if value is not _ABSENT)
    return before


def _differing(module: ModuleType, values: dict[str, object]) -> list[_Name]:
    own = vars(module)
    return [(module.__name__, n) for n, value in values.items() if own.get(n, _ABSENT) is not value]


def _definitions(module: ModuleType, code: CodeType) -> list[_Definition]:
    """A statement that sets no name is left out, since what it does could not be undone."""
    found: list[_Definition] = []
    for statement in ast.parse(Path(str(module.__file__)).read_bytes()).body:
        nodes = list(_run_at_import(statement))
        sets = {name for node in nodes for name in _sets(node, module)}
        reads = {name for node in nodes for name in _reads(node, module)}
        new = _Definition(module, code, [statement], sets, reads)
        for earlier in [each for each in found if not each.sets.isdisjoint(sets)]:
            found.remove(earlier)
            new.statements += earlier.statements
            new.sets |= earlier.sets
            new.reads |= earlier.reads
        if sets:
            found.append(new)
    return found


def _run_at_import(node: ast.AST) -> Iterator[ast.AST]:
    """Of a class or a function, only its bases and decorators count."""
    yield node
    parts: Iterable[ast.AST] = ast.iter_child_nodes(node)
    if isinstance(node, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
        parts = [*getattr(node, "bases", ()), *getattr(node, "decorator_list", ())]
    for part in parts:
        yield from _run_at_import(part)


def _sets(node: ast.AST, module: ModuleType) -> list[str]:
    match node:
        case ast.Name(name, ast.Store()) | ast.ClassDef(name) | ast.FunctionDef(name):
            return [name]
        case ast.ImportFrom(_, [ast.alias("*")]):
            return [name for _, name in _reads(node, module)]
        case ast.alias(name, other_name):
            return [other_name or name.partition(".")[0]]
    return []


def _reads(node: ast.AST, module: ModuleType) -> list[_Name]:
    match node:
        case ast.Name(name, ast.Load()):
            return [(module.__name__, name)]
        case ast.Call(ast.Name(name)) if isinstance(called := vars(module).get(name), FunctionType):
            return [(called.__module__, each) for each in called.__code__.co_names]
        case ast.Import(names) if any(each.name.startswith(_LIBRARY) for each in names):
            return [_IMPORT_OF_THE_LIBRARY]
        case ast.ImportFrom(source, names, level):
            source = importlib.util.resolve_name("." * level + (source or ""), module.__package__)
            if source.startswith(_LIBRARY):
                return [_IMPORT_OF_THE_LIBRARY]
            if names[0].name == "*" and (home := sys.modules.get(source)):
                known = [*vars(home), *_set_aside.get(home, ())]
                return [(source, name) for name in known if not name.startswith("_")]
            return [(source, each.name) for each in names]
    return []
