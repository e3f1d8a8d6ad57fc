"""Transformer Engine on a CPU has the real library's names, signatures and parameters.

The real library cannot be imported without CUDA, so its wheel is parsed.
"""

import ast
import functools
import importlib.util
import inspect
import os
import zipfile

import pytest
import torch

from pgkit.emulation.engine import attention, lacking, linear, norms, optimizers
from pgkit.emulation.engine.names import NAMES

pytestmark = pytest.mark.skipif(
    "ENGINE_WHEEL" not in os.environ, reason="run `make test-signatures`"
)
COMPILED = "transformer_engine_torch"


@functools.cache
def parsed(module):
    """A module's package, and its statements with those under `if` and `try`."""
    root, path = zipfile.Path(os.environ["ENGINE_WHEEL"]), module.replace(".", "/")
    if (root / path / "__init__.py").exists():
        package, file = module, root / path / "__init__.py"
    else:
        package, file = module.rpartition(".")[0], root / f"{path}.py"
    body = ast.parse(file.read_text(encoding="utf-8")).body
    for node in body:
        body += node.body if isinstance(node, ast.If | ast.Try) else []
    return package, body


def definition(module, name):
    """The module and the statement, if not compiled, that define a name. Or else `None`."""
    if module == COMPILED:
        return module, None
    if not module.startswith("transformer_engine."):
        return None
    package, body = parsed(module)
    for node in body:
        targets = [getattr(each, "id", None) for each in getattr(node, "targets", [node])]
        if name == getattr(node, "name", None) or name in targets:
            return module, node
        for alias in node.names if isinstance(node, ast.ImportFrom) else ():
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            if (alias.asname or alias.name) == name:
                return definition(source, alias.name)
            if alias.name == "*" and (found := definition(source, name)):
                return found
    return None


def methods(module, node):
    """With the inherited ones."""
    found = {}
    for base in node.bases:
        if isinstance(base, ast.Name) and (parent := definition(module, base.id)):
            found |= methods(*parent)
    return found | {each.name: each for each in node.body if isinstance(each, ast.FunctionDef)}


def real_signature(function, own):
    """Defaults are worked out among the names of pgkit's module."""
    function = ast.FunctionDef("real", function.args, [ast.Pass()], [], lineno=1)
    scope = dict(vars(inspect.getmodule(own)))
    exec(f"from __future__ import annotations\n{ast.unparse(function)}", scope)
    return plain_signature(scope["real"])


def plain_signature(function):
    parameters = inspect.signature(function).parameters.values()
    return [(each.name, each.kind, each.default) for each in parameters]


def test_every_name_is_where_the_library_has_it():
    names = [(module, name) for module in NAMES for name in NAMES[module]]
    assert [pair for pair in names if definition(*pair) is None] == []


def test_every_function_and_method_has_the_librarys_signature():
    pairs = {}
    for module, names in NAMES.items():
        for name, own in names.items():
            home, real = definition(module, name)
            if inspect.getmodule(own) is lacking or name.endswith("SplitAlongDim"):
                continue  # they refuse any call, or autograd passes the arguments on
            if isinstance(real, ast.FunctionDef):
                pairs[name] = own, real
            elif isinstance(real, ast.ClassDef) and not isinstance(own, type):
                pairs[name] = own, methods(home, real)["__init__"]
            elif isinstance(real, ast.ClassDef):
                of_library = methods(home, real)
                for method, function in inspect.getmembers(own, inspect.isfunction):
                    public = method == "__init__" or not method.startswith("_")
                    if public and function.__module__.startswith("pgkit"):
                        pairs[f"{name}.{method}"] = function, of_library[method]
    assert {"Linear.forward", "FusedAdam.initialize_state", "moe_unpermute"} < pairs.keys()
    found = {name: plain_signature(own) for name, (own, _) in pairs.items()}
    expected = {name: real_signature(real, own) for name, (own, real) in pairs.items()}
    for name in pairs:
        if expected[name][:1] != found[name][:1]:  # a class that is used as a function
            del expected[name][0]
    assert found == expected


def strings_in(module, name, method):
    """In the order of the source."""
    nodes = ast.walk(methods(*definition(f"transformer_engine.pytorch{module}", name))[method])
    texts = [node for node in nodes if isinstance(getattr(node, "value", None), str)]
    return list(
        dict.fromkeys(n.value for n in sorted(texts, key=lambda n: (n.lineno, n.col_offset)))
    )


def test_parameters_and_states_have_the_librarys_names_in_its_order():
    for module, layer in (
        ("", linear.Linear(2, 2)),
        ("", linear.LayerNormLinear(2, 2)),
        ("", linear.GroupedLinear(1, 2, 2)),
        ("", attention.DotProductAttention(2, 2, softmax_type="learnable")),
        (".ops", norms.LayerNorm(2)),
        (".ops", norms.RMSNorm(2)),
    ):
        *own, extra = (name.rstrip("0") for name in layer.state_dict())
        real = strings_in(module, type(layer).__name__, "__init__")
        assert [name for name in real if name in own] == own
        assert extra == "_extra_state"

    adam = optimizers.FusedAdam([weight := torch.zeros(2)], master_weights=True)
    adam.initialize_state(weight, False)
    assert (
        list(adam.state[weight]) == strings_in(".optimizers", "FusedAdam", "initialize_state")[1:]
    )
    real = strings_in(".optimizers", "FusedAdam", "__init__")
    assert [name for name in real if name in adam.defaults] == list(adam.defaults)
