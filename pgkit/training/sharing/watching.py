"""Watch the torch hooks that a user has put on a model's layers, while its rows are trees.

A hook that only looks does no harm. One that changes values may depend on a token's place, and a
loss that is made from what one saw would count a shared token once.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from pgkit.errors import ConfigError
from pgkit.protocols import Chunk
from pgkit.training.sharing.obstacles import head_needs_whole_samples, is_trusted, name_of
from pgkit.upstream.megatron.wrappers import unwrap

Report = Callable[[Exception], None]
_TABLES = ("forward_pre_hooks", "forward_hooks", "backward_pre_hooks", "backward_hooks")
_SEEN_BY, _WHOLE = "pgkit.seen_by", "pgkit.whole"  # in the metadata of autograd's nodes


@attrs.define(eq=False)
class HookWatch:
    """`_seen` has the hook's name for each tensor that one saw and that is still alive."""

    _report: Report
    _modules: set[torch.nn.Module] = attrs.Factory(set)
    _seen: Any = attrs.Factory(WeakIdKeyDictionary)

    @contextlib.contextmanager
    def over(self, chunks: Sequence[Chunk]) -> Iterator[None]:
        self._modules = {module for chunk in chunks for module in chunk.modules()}
        if head_needs_whole_samples(last := unwrap(chunks[-1])):
            self._modules -= set(last.output_layer.modules())
        tables = [getattr(module, f"_{name}") for module in self._modules for name in _TABLES]
        tables += [getattr(torch.nn.modules.module, f"_global_{name}") for name in _TABLES]
        replaced = self._watch(tables)
        try:
            yield
        finally:
            for table, key, hook in replaced:
                if key in table:  # a hook may remove itself
                    table[key] = hook

    def _watch(self, tables: Iterable[dict[int, Any]]) -> list[tuple[dict[int, Any], int, Any]]:
        hooks = [(table, *entry) for table in tables for entry in table.items()]
        hooks = [(table, key, hook) for table, key, hook in hooks if not is_trusted(hook)]
        for table, key, hook in hooks:
            table[key] = functools.partial(self._call, hook)
        return hooks

    def _call(self, hook: Any, *given: object) -> object:
        def versions(values: object) -> set[tuple[int, int]]:
            return {(id(each), each._version) for each in _tensors_in(values)}

        if isinstance(given[0], torch.nn.Module) and given[0] not in self._modules:
            return hook(*given)  # a global hook, on a module that takes no tree
        activations = [x for x in _tensors_in(given) if not isinstance(x, torch.nn.Parameter)]
        for each in activations:
            self._seen[each] = name_of(hook)
            _mark(each, _SEEN_BY, name_of(hook))
        before, result = versions(given), hook(*given)
        self._watch(each._backward_hooks for each in activations if each._backward_hooks)
        if not versions((given, result)) <= before:
            self._report(
                ConfigError(
                    f"The hook {name_of(hook)} of a {type(given[0]).__name__} changes values, so "
                    "sharing may change the result. Leave share_prefixes out. If the hook treats "
                    "each token by itself, give its function the attribute shares_prefixes = True."
                )
            )
        return result

    def check_loss(self, loss: Tensor, made_values: object) -> None:
        """It may reach the model's activations only through nodes that give it every copy."""
        for each, name in self._seen.items():
            _mark(each, _SEEN_BY, name)  # a recomputed block's output gets its node only later
        nodes: list[Any] = [loss.grad_fn]
        passed = {None, made_values}
        while nodes:
            if (node := nodes.pop()) in passed or _WHOLE in node.metadata:
                continue
            if name := node.metadata.get(_SEEN_BY):
                raise ConfigError(
                    f"The loss uses activations that the hook {name} kept. They hold a shared "
                    "token once, so sharing would change the result. Leave share_prefixes out."
                )
            passed.add(node)
            nodes += [before for before, _ in node.next_functions]


def _tensors_in(values: object) -> list[Tensor]:
    return [v for v in tree_leaves(values) if isinstance(v, Tensor) and not v.is_inference()]


def mark_as_whole(tensor: Tensor) -> None:
    """It has every copy of each token, so a loss may use it."""
    _mark(tensor, _WHOLE, True)


def _mark(tensor: Any, key: str, value: object) -> None:
    if tensor.grad_fn is not None:
        tensor.grad_fn.metadata[key] = value
