"""Notice when a receiver's targets are not the memory that their model computes with.

The tensors of a `state_dict()` keep the old memory when their model moves or is given new
parameters, and hold no reference to the model. So it is looked for among the process's modules.
"""

import gc
import weakref
from collections import Counter
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor
from torch.nn import Module

from pgkit.errors import ConfigError
from pgkit.upstream.torch.live import has_storage, live, version_of


class Owners:
    """The outermost modules that use the targets' memory, and in how many places each does."""

    def __init__(self, targets: Mapping[str, Tensor]) -> None:
        self._targets = {name: each for name, each in targets.items() if has_storage(each)}
        self._names = {_memory(each): name for name, each in self._targets.items()}
        self._found: list[tuple[weakref.ref[Module], Counter[int]]] = []
        if self._targets:
            gc.collect()  # a model that is garbage already owns nothing
            self._require_no_leftover(self._search())

    def require_unchanged(self) -> None:
        orphans: set[int] = set()
        for reference, uses in self._found:
            if (model := reference()) is None:
                orphans.update(uses)
                continue
            for memory in uses - self._uses_in(model):
                raise moved(self._names[memory])
        if orphans:  # perhaps only a wrapper of the model has gone
            before = self._found
            self._search()
            for memory in orphans - self._owned():
                self._found = before
                raise moved(self._names[memory])

    def _search(self) -> list[Module]:
        """It gives every outermost module, owner or not."""
        modules = [
            module
            for module in live(Module, next(iter(self._targets.values())))
            if isinstance(vars(module).get("_modules"), dict)
        ]
        inner = {id(child) for module in modules for child in Module.children(module)}
        models = [module for module in modules if id(module) not in inner]
        counted = ((weakref.ref(model), self._uses_in(model)) for model in models)
        self._found = [(reference, uses) for reference, uses in counted if uses]
        return models

    def _owned(self) -> set[int]:
        return {memory for _, uses in self._found for memory in uses}

    def _uses_in(self, model: Module) -> Counter[int]:
        return Counter(memory for memory in map(_memory, _weights(model)) if memory in self._names)

    def _require_no_leftover(self, models: list[Module]) -> None:
        """Refuse a `state_dict()` whose model moved before the receiver was made.

        Such a tensor still counts its writes together with the parameter that it came from.
        """
        owned = self._owned()
        strays = {
            name: target
            for name, target in self._targets.items()
            if _memory(target) not in owned and not target.is_inference()
        }
        weights = [each for model in models for each in _weights(model) if not each.is_inference()]
        if not _share_a_version(list(strays.values()), weights):
            return
        raise moved(next(name for name in strays if _share_a_version([strays[name]], weights)))


def moved(name: str) -> ConfigError:
    return ConfigError(
        f"The model's {name} has moved to other memory than its target, as after .to() or when a "
        "parameter is replaced, so the model would keep its old weights. Make new ends on both "
        "sides, with targets taken from the model as it is."
    )


def _share_a_version(targets: list[Tensor], weights: list[Tensor]) -> bool:
    before = list(map(version_of, weights))
    torch.autograd.graph.increment_version(targets)
    return before != list(map(version_of, weights))


def _memory(tensor: Tensor) -> int:
    return id(tensor.untyped_storage())


def _weights(model: Module) -> Iterator[Tensor]:
    for listing in (Module.named_parameters, Module.named_buffers):
        yield from (each for _, each in listing(model, remove_duplicate=False) if has_storage(each))
