"""Watch the torch hooks that a user has put on a model, while its rows are trees.

A hook that only looks does no harm. One that changes values may depend on a token's place, and a
loss that is made from what one saw would count a shared token once.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from pgkit.errors import ConfigError
from pgkit.protocols import Chunk
from pgkit.training.sharing.obstacles import is_known

Report = Callable[[Exception], None]
_TABLES = ("forward_pre_hooks", "forward_hooks", "backward_pre_hooks", "backward_hooks")
_SEEN_BY = "pgkit.seen_by"


@contextlib.contextmanager
def watching_hooks(chunks: Sequence[Chunk], report: Report) -> Iterator[None]:
    modules = {module for chunk in chunks for module in chunk.modules()}
    tables = [getattr(module, f"_{name}") for module in modules for name in _TABLES]
    tables += [getattr(torch.nn.modules.module, f"_global_{name}") for name in _TABLES]
    hooks = [(table, *entry) for table in tables for entry in table.items()]
    hooks = [(table, key, hook) for table, key, hook in hooks if not _is_trusted(hook)]
    for table, key, hook in hooks:
        table[key] = functools.partial(_watched, hook, report)
    try:
        yield
    finally:
        for table, key, hook in hooks:
            if key in table:  # a hook may remove itself
                table[key] = hook


def _is_trusted(hook: Any) -> bool:
    if getattr(hook, "shares_prefixes", False):
        return True
    return _is_trusted(hook.func) if isinstance(hook, functools.partial) else is_known(hook)


def _watched(hook: Any, report: Report, *given: object) -> object:
    def versions(values: object) -> set[tuple[int, int]]:
        return {(id(each), each._version) for each in _tensors_in(values)}

    note_seen(given, hook)
    before, result = versions(given), hook(*given)
    if not versions((given, result)) <= before:
        report(
            ConfigError(
                f"The hook {name_of(hook)} changes the values of a {type(given[0]).__name__}, so "
                "sharing may change the result. Leave share_prefixes out. If the hook treats each "
                "token by itself, give its function the attribute shares_prefixes = True."
            )
        )
    return result


def _tensors_in(values: object) -> list[Tensor]:
    return [v for v in tree_leaves(values) if isinstance(v, Tensor) and not v.is_inference()]


def name_of(hook: object) -> object:
    return getattr(hook, "__qualname__", hook)


def note_seen(values: object, hook: object) -> None:
    for each in _tensors_in(values):
        if node := cast(Any, each.grad_fn):
            node.metadata[_SEEN_BY] = name_of(hook)


def refuse_what_hooks_saw(loss: Tensor, made_values: object) -> None:
    """A loss may reach the model's activations only through the node that gives it every copy."""
    nodes: list[Any] = [loss.grad_fn]
    seen = {None, made_values}
    while nodes:
        if (node := nodes.pop()) in seen:
            continue
        if name := node.metadata.get(_SEEN_BY):
            raise ConfigError(
                f"The loss uses activations that the hook {name} kept. They hold a shared token "
                "once, so sharing would change the result. Leave share_prefixes out."
            )
        seen.add(node)
        nodes += [before for before, _ in node.next_functions]
