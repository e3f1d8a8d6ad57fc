"""A snapshot of the public names and signatures. `python -m tests.test_public_api` updates it."""

import argparse
import inspect
import re
from importlib import import_module
from pathlib import Path

from pgkit import cli
from pgkit.layout.roles import ALL_ROLES

RECORD = Path(__file__).with_name("public_api.txt")
FEATURES = ("training", "checkpoint", "reshard", "hf", "witness", "recovery", "testing")
FEATURES += ("rollout",)
MODULES = ("pgkit", *(f"pgkit.{name}" for name in FEATURES))
CONSTRUCTED = ("Layout", "ProcessGroupCollection", "Resharder", "ResilientTrainer")
CONSTRUCTED += ("WeightSender", "WeightReceiver", "Family", "WeightRow")
CONSTRUCTED += ("MultimodalModel", "Encoder", "Media")


def signature(function):
    found = inspect.signature(function)
    plain = [p.replace(annotation=p.empty) for p in found.parameters.values()]
    shown = str(found.replace(parameters=plain, return_annotation=found.empty))
    return re.sub(r"<function .*? at 0x\w+>", "<function>", shown)


def describe(name, value):
    if not inspect.isclass(value):
        yield name + signature(value)
        return
    bases = [base.__name__ for base in value.__mro__[1:] if issubclass(base, Exception)]
    yield f"class {name}" + (f" < {', '.join(bases)}" if bases else "")
    if value.__name__ in CONSTRUCTED:
        yield name + signature(value)
    assigned = re.findall(r"self\.([a-z]\w*)(?=[,:][^(\n]* = | = )", inspect.getsource(value))
    members = {*vars(value), *vars(value).get("__annotations__", ()), *assigned}
    for member in sorted(members):
        if member[0] != "_" or member in ("__call__", "__enter__"):
            held = getattr(value, member, None)
            yield f"{name}.{member}" + (signature(held) if inspect.isroutine(held) else "")


def surface():
    for module in map(import_module, MODULES):
        for name in module.__all__:
            yield from describe(f"{module.__name__}.{name}", getattr(module, name))
    yield from (f"role {role}" for role in ALL_ROLES)
    for command in cli._COMMANDS:
        parser = argparse.ArgumentParser()
        import_module(f"pgkit.cli.{command}").add_arguments(parser)
        for action in parser._actions[1:]:
            yield f"$ pgkit {command} {' '.join(action.option_strings) or action.dest.upper()}"


def test_the_public_surface_is_the_recorded_one():
    assert list(surface()) == RECORD.read_text().splitlines()


def test_every_public_name_has_a_docstring():
    for module in map(import_module, MODULES):
        assert [name for name in module.__all__ if not getattr(module, name).__doc__] == []


if __name__ == "__main__":
    RECORD.write_text("\n".join(surface()) + "\n")
