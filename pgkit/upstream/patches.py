"""The registry of all that pgkit patches in Megatron and torch. docs/patches.md is made from it.

A patch is a function under `@patch`, `@wrapping` or `@editing`, whose docstring gives the reason.
Its targets are written as "module:Class.attribute", where a leading dot stands for `megatron.core`.
They are looked up when the patch is first used, so a name that upstream drops breaks no import.
"""

import contextlib
import enum
import functools
import logging
from collections.abc import Callable, Mapping
from importlib import import_module
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any, Literal, ParamSpec, get_args

import attrs

from pgkit.errors import ConfigError, PgkitError, did_you_mean
from pgkit.upstream.bindings import Bindings, Change, diverted, original_of

Kind = Literal["glue", "correction", "speed", "emulation"]
Builder = Callable[..., list[Change]]
_Arguments = ParamSpec("_Arguments")

PATCHES: dict[str, "Patch"] = {}
_switches = SimpleNamespace(off=frozenset())
_log = logging.getLogger("pgkit")


class PatchError(PgkitError, RuntimeError):
    """The installed Megatron or torch lacks a name that a patch needs."""


class Scope(enum.StrEnum):
    """For how long a patch holds."""

    COLLECTION = "Inside `activate()`, from the collection's own state"
    ACTIVATE = "Inside `activate()` and `replace_mpu()`, on every device"
    CPU = "Inside `activate()` on a CPU collection, and inside `replace_mpu()` with no GPU"
    REPLACE_MPU = "Inside `replace_mpu()`"
    NO_GPU = "Inside `replace_mpu()`, with no GPU"
    BUILD = "While a model or an optimizer is built"
    STEP = "While a step or a forward pass runs"
    CALL = "During one other call"
    OBJECT = "For the life of a model, an optimizer or a config"
    PROCESS = "For the life of the process"


@attrs.frozen
class Feature:
    """What needs a patch whose scope is wider than that, such as all of `activate()`.

    If a target is missing, the `entries` raise for the arguments that `when` accepts, and the rest
    of the scope works. If there is no entry either, a correction raises and any other patch warns.
    """

    entries: tuple[str, ...] = ()
    when: Callable[..., object] = lambda *args, **kwargs: True


def models_with(test: Callable[[Any], object]) -> Feature:
    """The models whose config passes `test`."""

    def when(block: object, config: object = None, *args: object, **kwargs: object) -> object:
        return test(getattr(block, "config", config))

    block = ".transformer.transformer_block:TransformerBlock."
    return Feature(under(block, "__init__", "forward"), when)


@attrs.define(eq=False, slots=False)
class Patch:
    """One entry of the registry.

    Attributes:
        targets: What it replaces.
        uses: What it only calls or reads. These must exist too.
        adds: What it sets though upstream may lack it.
        where_present: What it replaces only in the installations that have it.
        since: The first minor of Megatron that it applies to.
        before: The first one that it does not apply to.
        test: The test that fails when upstream no longer needs it.
    """

    name: str
    kind: Kind
    scope: Scope
    reason: str
    targets: tuple[str, ...] = ()
    uses: tuple[str, ...] = ()
    adds: tuple[str, ...] = ()
    where_present: tuple[str, ...] = ()
    since: tuple[int, int] | None = None
    before: tuple[int, int] | None = None
    needed_by: Feature | None = None
    test: str | None = None
    build: Builder = lambda: []

    def __attrs_post_init__(self) -> None:
        PATCHES[self.name] = self

    @functools.cached_property
    def applies(self) -> bool:
        """Whether it is meant for the installed Megatron."""
        if not (self.since or self.before):
            return True
        minor: tuple[int, int] = find(".package_info:MAJOR"), find(".package_info:MINOR")
        return (self.since or minor) <= minor and (not self.before or minor < self.before)

    @functools.cached_property
    def missing(self) -> dict[str, Exception]:
        """Each name that it needs and upstream lacks, with the error of looking it up."""
        needed = self.targets + self.uses if self.applies else ()
        return {absolute(path): error for path in needed if (error := _lookup_error(path))}

    @property
    def is_on(self) -> bool:
        return self.applies and _switches.off.isdisjoint((self.name, self.kind))

    def describe_missing(self, target: str, cause: Exception | None = None) -> str:
        from_torch = (target if ":" in target else absolute(self.targets[0])).startswith("torch")
        package, module = ("torch", "torch") if from_torch else ("megatron-core", "megatron.core")
        why = f" ({type(cause).__name__}: {cause})" if cause else ""
        return (
            f"pgkit's patch {self.name} needs {target.replace(':', '.')}, which {package} "
            f"{import_module(module).__version__} lacks{why}. Install a version of {package} "
            "that pgkit supports, or upgrade pgkit."
        )

    def require(self) -> None:
        for target, cause in self.missing.items():
            raise PatchError(self.describe_missing(target, cause)) from cause

    def apply(self, *changes: Change) -> Bindings:
        """The context in which `changes` hold. Only a name that the patch `adds` may be new."""
        self.require()
        return Bindings(*((owner, self._checked(owner, values)) for owner, values in changes))

    def __call__(self, *args: object, **kwargs: object) -> Bindings:
        """The context in which the whole patch holds."""
        if not self.is_on:
            return Bindings()
        try:
            self.require()
            return self.apply(*self.build(*args, **kwargs))
        except PatchError as error:
            return self._in_its_absence(error)

    def _checked(self, owner: object, values: Mapping[str, object]) -> Mapping[str, object]:
        new = {name for name in values if not hasattr(owner, name)}
        if not new or isinstance(owner, FunctionType):  # `diverted` adds a signature
            return values
        skipped = new.intersection(map(_last_name, self.where_present))
        for name in new - skipped - set(map(_last_name, self.adds)):
            label = getattr(owner, "__name__", type(owner).__name__)
            raise PatchError(self.describe_missing(f"{label}.{name}"))
        return {name: value for name, value in values.items() if name not in skipped}

    def _in_its_absence(self, error: PatchError) -> Bindings:
        if self.kind == "speed":
            return Bindings()
        if not (feature := self.needed_by):
            raise error
        if entries := [entry for entry in feature.entries if not _lookup_error(entry)]:
            return Bindings(*(_refusing(entry, feature.when, error) for entry in entries))
        if self.kind == "correction":
            raise error
        _log.warning("%s Until then, that patch is off.", error)
        return Bindings()


class PatchSet:
    """All patches of one scope, as a context that is built once. Only its outermost block acts.

    `arguments` has the argument of each patch that takes one.
    """

    def __init__(self, scope: Scope, arguments: Mapping[Patch, object] | None = None) -> None:
        self._scope, self._arguments = scope, arguments or {}
        self._built: dict[frozenset[str], Bindings] = {}
        self._entered, self._depth = Bindings(), 0

    def __enter__(self) -> None:
        if not self._depth:
            self._entered = self._built.get(_switches.off) or self._build()
            self._entered.__enter__()
        self._depth += 1

    def __exit__(self, *error: object) -> None:
        self._depth -= 1
        if not self._depth:
            self._entered.__exit__()

    def _build(self) -> Bindings:
        members = [each for each in PATCHES.values() if each.scope is self._scope]
        # This imports the targets' modules, which must not see a patch while they are imported.
        members.sort(key=lambda each: bool(each.missing))
        whole = Bindings()
        with contextlib.ExitStack() as earlier:  # so that two patches of one name both hold
            for each in members:
                bindings = each(self._arguments[each]) if each in self._arguments else each()
                earlier.enter_context(bindings)
                whole += bindings
        self._built[_switches.off] = whole
        return whole


def patch(kind: Kind, scope: Scope, *targets: str, **options: Any) -> Callable[[Builder], Patch]:
    """Register a function that lists changes. A call of the result gives their context."""

    def register(build: Builder) -> Patch:
        reason = " ".join((build.__doc__ or "").split())
        return Patch(build.__name__, kind, scope, reason, targets, build=build, **options)

    return register


def wrapping(
    kind: Kind, scope: Scope, *targets: str, **options: Any
) -> Callable[[Callable[..., object]], Patch]:
    """Register a function that takes each target's present value, and gives its replacement."""

    def register(wrap: Callable[..., object]) -> Patch:
        @functools.wraps(wrap)
        def build(*args: object) -> list[Change]:
            changes: dict[object, dict[str, object]] = {}
            for owner, name in map(_locate, targets):
                changes.setdefault(owner, {})[name] = wrap(getattr(owner, name), *args)
            return list(changes.items())

        return patch(kind, scope, *targets, **options)(build)

    return register


def editing(
    kind: Kind, scope: Scope, *targets: str, **options: Any
) -> Callable[[Callable[_Arguments, None]], Callable[_Arguments, None]]:
    """Register a function that itself changes the objects that it is given."""

    def register(edit: Callable[_Arguments, None]) -> Callable[_Arguments, None]:
        reason = " ".join((edit.__doc__ or "").split())
        entry = Patch(edit.__name__, kind, scope, reason, targets, **options)

        @functools.wraps(edit)
        def checked(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> None:
            if entry.is_on and not (kind == "speed" and entry.missing):
                entry.require()
                edit(*args, **kwargs)

        return checked

    return register


def turned_off(*names: str) -> Bindings:
    """A context without these patches or kinds of patch. Enter it before they are applied."""
    known = [*PATCHES, *get_args(Kind)]
    for name in set(names).difference(known):
        raise ConfigError(f"{name!r} is no patch and no kind of patch.{did_you_mean(name, known)}")
    return Bindings((_switches, {"off": _switches.off.union(names)}))


def under(prefix: str, *names: str) -> tuple[str, ...]:
    """Several targets in one module or class."""
    return tuple(prefix + name for name in names)


def absolute(path: str) -> str:
    return f"megatron.core{path}" if path.startswith(".") else path


def find(path: str) -> Any:
    """The module, or the object in a module, that a target names."""
    module, _, names = absolute(path).partition(":")
    return functools.reduce(getattr, filter(None, names.split(".")), import_module(module))


def _lookup_error(path: str) -> Exception | None:
    try:
        find(path)
    except (ImportError, AttributeError) as error:
        return error
    return None


def _last_name(path: str) -> str:
    return path.replace(":", ".").rpartition(".")[2]


def _locate(path: str) -> tuple[Any, str]:
    name = _last_name(path)
    return find(path.removesuffix(name)), name


def _refusing(entry: str, when: Callable[..., object], error: PatchError) -> Change:
    owner, name = _locate(entry)
    function = getattr(owner, name)
    divert = isinstance(owner, ModuleType) and not function.__closure__  # it is imported by name
    stock = original_of(function) if divert else function

    @functools.wraps(function)
    def refuse(*args: object, **kwargs: object) -> object:
        if when(*args, **kwargs):
            raise PatchError(*error.args) from error.__cause__
        return stock(*args, **kwargs)

    return diverted(function, refuse) if divert else (owner, {name: refuse})
