"""Run a module's calls, and its part of the backward pass, inside a context."""

import copy
import functools
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from pgkit.upstream.patches import Scope, editing

Context = Callable[[], AbstractContextManager[object]]


@editing(
    "glue",
    Scope.OBJECT,
    "torch.nn:Module._call_impl",
    "torch.autograd.function:BackwardCFunction.apply",
    uses=("torch.autograd:_get_sequence_nr", "torch.utils._pytree:tree_leaves"),
)
def call_within(module: torch.nn.Module, context_for: Callable[[], Context | None]) -> None:
    """Runs a model's calls, and its part of the backward pass, on the model's own collection. A
    pair of forward hooks would not leave the collection after Ctrl-C."""
    # Before each call, `context_for` gives the context to run it in, if any.
    vars(module)["_call_impl"] = _CallWithin(module, context_for)


class _CallWithin:
    def __init__(self, module: torch.nn.Module, context_for: Callable[[], Context | None]) -> None:
        self._module, self._context_for = weakref.ref(module), context_for

    def __call__(self, *args: object, **kwargs: object) -> object:
        module: Any = self._module()
        if (context := self._context_for()) is None:
            return type(module)._call_impl(module, *args, **kwargs)
        first = torch.autograd._get_sequence_nr()
        with context():
            output = type(module)._call_impl(module, *args, **kwargs)
        _backward_within(output, first, context)
        return output

    def __deepcopy__(self, memo: dict[int, object]) -> "_CallWithin":
        module: Any = copy.deepcopy(self._module(), memo)
        return _CallWithin(module, self._context_for)

    def __reduce__(self) -> tuple[object, tuple[object, ...]]:
        module: Any = self._module()
        return functools.partial, (type(module)._call_impl, module)


def _backward_within(output: object, first: int, context: Context) -> None:
    """Only functions written in Python, such as recomputation, can tell what the context is."""
    leaves = torch.utils._pytree.tree_leaves(output)
    nodes: list[Any] = [getattr(leaf, "grad_fn", None) for leaf in leaves]
    seen = set()
    while nodes:
        node = nodes.pop()
        if node is None or node in seen or node._sequence_nr() < first:
            continue
        seen.add(node)
        nodes += (earlier for earlier, _ in node.next_functions)
        if isinstance(node, BackwardCFunction):
            apply = functools.partial(_apply, weakref.ref(node), context)
            vars(node).setdefault("apply", apply)  # the innermost module's context stays


def _apply(node: "weakref.ref[Any]", context: Context, *gradients: object) -> object:
    function: Any = node()
    with context():
        return type(function).apply(function, *gradients)
