"""Which slice of which Hugging Face weight lies where in a vLLM model.

vLLM's own `load_weights` knows how it fuses and splits, for every model and every TP, PP and EP. So
it is run on tensors that have no memory, and its copies are noted and not made.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from pgkit.errors import ConfigError
from pgkit.rollout.targets import Slice

_INSTEAD = "Give this engine whole tensors, through reload_weights."
_ATEN = torch.ops.aten
# vLLM loads Mamba's A_log, and then replaces it with -exp(A_log).
_REPEATABLE = (_ATEN.exp.default, _ATEN.neg.default)
_Steps = tuple[Callable[[Tensor], Tensor], ...]


class TracedLoad(TorchDispatchMode):
    """What `model.load_weights` would do with weights of these shapes. It changes nothing.

    Attributes:
        slices: By a weight's name, views of the model with their offsets in that weight.
        zeroed: Views that would be filled with zeros, such as a vocabulary's padding.
    """

    def __init__(self, model: Any, shapes: Mapping[str, tuple[int, ...]]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.slices: dict[str, list[Slice]] = defaultdict(list)
        self.zeroed: list[Tensor] = []
        weights = {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}
        self._weights = {_memory(weight): (name, weight) for name, weight in weights.items()}
        owned = (*model.named_parameters(), *model.named_buffers())
        self._owned = {_memory(tensor): name for name, tensor in owned}
        self._blank: set[int] = set()
        self._written: dict[int, Tensor] = {}  # the last view of each memory
        self._results: dict[int, tuple[Tensor, Tensor, _Steps]] = {}  # each with its origin
        self._conversions: dict[int, tuple[Tensor, _Steps]] = {}
        with torch.no_grad(), self:
            model.load_weights(iter(weights.items()))

    def writes(self, parameter: Tensor) -> bool:
        return _memory(parameter) in self._written

    def convert(self) -> None:
        """Do what loading does to values once they are in place. Call it once after each fill."""
        for view, steps in self._conversions.values():
            for step in steps:
                view.copy_(step(view))

    def __torch_dispatch__(
        self, func: Any, types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        first: Any = args[0] if args else None
        memory = _memory(first) if isinstance(first, Tensor) else 0
        is_model, is_weight = memory in self._owned, memory in self._weights
        if is_weight and func in (_ATEN.clone.default, _ATEN._to_copy.default):
            return first.detach()  # the same values, so it stays the same slice
        changes = func._schema.is_mutable and torch.Tag.inplace_view not in func.tags
        if changes:
            self._results.pop(memory, None)
        elif func in _REPEATABLE and (is_model or self._is_result(first)):
            _, origin, steps = self._results.get(memory, (first, first, ()))
            result = func(first)
            self._results[_memory(result)] = (result, origin, (*steps, func))
            return result
        if not (changes and (is_model or is_weight)):
            return func(*args, **(kwargs or {}))
        zeroes = func is _ATEN.zero_.default or (func is _ATEN.fill_.Scalar and args[1] == 0)
        is_open = is_model and memory not in self._conversions
        copies = is_open and func is _ATEN.copy_.default
        if is_weight and zeroes and first.numel() == self._weights[memory][1].numel():
            self._blank.add(memory)  # as a bias that only one TP rank adds
        elif is_open and zeroes:
            self.zeroed.append(first)
        elif copies and _memory(args[1]) in self._weights:
            self._note_copy(first, args[1])
        elif copies and self._is_converted(first, args[1]):
            self._conversions[memory] = (first, self._results[_memory(args[1])][2])
        else:
            name = self._owned[memory] if is_model else self._weights[memory][0]
            raise ConfigError(f"vLLM computes with {name} as it loads it. {_INSTEAD}")
        return first

    def _is_result(self, tensor: Tensor) -> bool:
        known = self._results.get(_memory(tensor))
        return known is not None and known[0].is_set_to(tensor)

    def _is_converted(self, target: Tensor, source: Tensor) -> bool:
        """Whether `source` was computed from just the values that were last copied to `target`."""
        filled = self._written.get(_memory(target))
        if filled is None or not self._is_result(source):
            return False
        _, origin, _ = self._results[_memory(source)]
        return target.is_set_to(filled) and target.is_set_to(origin)

    def _note_copy(self, target: Tensor, source: Tensor) -> None:
        name, weight = self._weights[_memory(source)]
        self._written[_memory(target)] = target
        if _memory(source) in self._blank:
            self.zeroed.append(target)
        elif target.numel():
            self.slices[name].append(_as_slice(name, target, source, weight))


def _as_slice(name: str, target: Tensor, source: Tensor, weight: Tensor) -> Slice:
    """`target` with the axes of `weight`, and where in that its view `source` starts."""
    axis_of = {weight.stride(axis): axis for axis, size in enumerate(weight.shape) if size > 1}
    source, target = source.squeeze(), target.squeeze()
    axes = [axis_of.get(stride) for stride in source.stride()]
    refusal = ConfigError(f"vLLM rearranges {name} as it loads it. {_INSTEAD}")
    if source.shape != target.shape or len(set(axes)) < len(axes):
        raise refusal
    start, whole = int(source.storage_offset()), weight.shape
    offsets = [start // step % size for step, size in zip(weight.stride(), whole, strict=True)]
    shape, strides = [1] * len(whole), [1] * len(whole)
    for axis, size, stride in zip(axes, target.shape, target.stride(), strict=True):
        if axis is None or offsets[axis] + size > whole[axis]:
            raise refusal
        shape[axis], strides[axis] = size, stride
    return target.as_strided(shape, strides), offsets


def _memory(tensor: Tensor) -> int:
    return id(tensor.untyped_storage())
