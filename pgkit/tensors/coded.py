"""Optimizer state that is stored in a narrower form, shown as the fp32 tensor that it stands for.

Values are worked out as they are copied, a piece at a time, so all state is never in fp32 at once.
"""

import abc
from collections.abc import Callable
from typing import Any, cast

import attrs
import torch
from torch import Tensor

from pgkit.models.record import OptimizerRecord
from pgkit.tensors.box import Box
from pgkit.tensors.flat import split_box

_ELEMENTS_AT_ONCE = 2**20
_HALF_A_STEP = 2**15  # between two bf16 values, in the last bits of an fp32
_FP16 = torch.finfo(torch.float16)


class Coding(abc.ABC):
    """How `stored` holds fp32 values. A `place` is a meta tensor that marks some of them."""

    stored: Tensor

    @abc.abstractmethod
    def read(self, place: Tensor) -> Tensor: ...

    @abc.abstractmethod
    def write(self, place: Tensor, values: Tensor) -> None: ...

    @abc.abstractmethod
    def follow(self, weight: Tensor) -> None:
        """As a master weight, go on from any elements of `weight` that have been set by hand."""

    def as_tensor(self) -> Tensor:
        shape, strides = self.stored.shape, self.stored.stride()
        whole = torch.empty_strided(shape, strides, dtype=torch.float32, device="meta")
        return cast(Tensor, Coded(self, whole))


@attrs.frozen(eq=False)
class Remainders(Coding):
    """What must be added to the bits of a bf16 weight, to make those of its fp32 master."""

    stored: Tensor
    weight: Tensor

    def read(self, place: Tensor) -> Tensor:
        return (self._bits(place) + _at(self.stored, place)).view(torch.float32)

    def write(self, place: Tensor, values: Tensor) -> None:
        """A master that does not round to its weight gives way to it. One that torch has rounded
        down from halfway does not fit, and loses its last bit."""
        gap = values.view(torch.int32) - self._bits(place)
        near = gap.clamp(-_HALF_A_STEP, _HALF_A_STEP) == gap
        _at(self.stored, place).copy_(gap.clamp_(max=_HALF_A_STEP - 1).mul_(near))

    def follow(self, weight: Tensor) -> None:
        """Any weight rounds to itself with an old remainder, but a zero may become NaN."""
        self.stored.masked_fill_((weight == 0).to(self.stored.device), 0)

    def _bits(self, place: Tensor) -> Tensor:
        return _at(self.weight, place).to(self.stored.device, torch.float32).view(torch.int32)


@attrs.define(eq=False)
class Scaled(Coding):
    """fp16, with one scale that puts the largest value at half of fp16's range.

    The scale depends on all values, so an optimizer's latest tensor that was written to stays in
    fp32, until another is or its `record` is told to finish.
    """

    stored: Tensor
    scale: Tensor
    record: OptimizerRecord
    _unscaled: Tensor | None = None

    def read(self, place: Tensor) -> Tensor:
        if self._unscaled is not None:
            return _at(self._unscaled, place).clone()
        return self._widened(_at(self.stored, place))

    @torch.inference_mode()  # since a transfer writes in that mode
    def write(self, place: Tensor, values: Tensor) -> None:
        if self._unscaled is None:
            self.record.finish_write()
            self._unscaled, self.record.unfinished_write = self._widened(self.stored), self._finish
        _at(self._unscaled, place).copy_(values)

    def follow(self, weight: Tensor) -> None:
        """A weight was rounded from the exact result of a step, which lies near the master."""
        master, weight = self._widened(self.stored), weight.to(self.stored.device)
        least = self.scale.to(master.device)[0] * _FP16.smallest_normal
        error = master.abs().add_(least).mul_(0.51 * _FP16.eps)
        low, high = (master - error).to(weight.dtype), error.add_(master).to(weight.dtype)
        self._store(master.where((low <= weight) & (weight <= high), weight))

    def _widened(self, part: Tensor) -> Tensor:
        return part.float().mul_(self.scale.to(part.device)[0])

    @torch.inference_mode()
    def _finish(self) -> None:
        assert self._unscaled is not None
        self._store(self._unscaled)
        self._unscaled = None

    def _store(self, values: Tensor) -> None:
        """What `_widened` gave is stored with the bits and the scale that it came from."""
        least, most = torch.aminmax(values)
        # On a GPU, torch would multiply by the rounded reciprocal of a plain number.
        scale = torch.maximum(-least, most) / torch.full_like(most, _FP16.max / 2)
        self.stored.copy_(values.mul_(torch.where(scale > 0, scale.reciprocal(), 0)))
        self.scale.copy_(scale)


def _at(tensor: Tensor, place: Tensor) -> Tensor:
    first = int(tensor.storage_offset()) + int(place.storage_offset())
    return tensor.detach().as_strided(place.shape, place.stride(), first)


@attrs.frozen(eq=False)
class Coded:
    """A view of a `Coding`, with as much of a tensor's interface as a `Shard`'s users need."""

    coding: Coding
    _place: Tensor

    def __getattr__(self, name: str) -> Any:
        if name in ("device", "is_cpu", "is_cuda", "is_meta"):
            return getattr(self.coding.stored, name)
        if name in ("view", "as_strided", "detach"):
            return lambda *args: Coded(self.coding, getattr(self._place, name)(*args))
        if name in ("shape", "dtype", "itemsize", "nbytes", "numel", "stride", "storage_offset"):
            return getattr(self._place, name)
        raise AttributeError(f"State in a narrower form has no {name}. Copy it to a tensor first.")

    def __getitem__(self, slices: Any) -> "Coded":
        return Coded(self.coding, self._place[slices])

    def is_contiguous(self) -> bool:
        """No memory holds its values in order."""
        return False

    def contiguous(self) -> Tensor:
        return self.to(self.device)

    def cpu(self) -> Tensor:
        return self.to("cpu")

    def to(self, device: torch.device | str) -> Tensor:
        return self.copy_to(torch.empty(self.shape, dtype=self.dtype, device=device))

    def copy_(self, source: Tensor, non_blocking: bool = False) -> "Coded":
        for run in self._runs():
            values = torch.empty_like(place := self._place[run], device=self.device)
            self.coding.write(place, values.copy_(source[run], non_blocking=non_blocking))
        return self

    def zero_(self) -> "Coded":
        return self.copy_(torch.zeros((), device=self.device).expand(self.shape))

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., object], types: object, args: Any, kwargs: Any = None
    ) -> Any:
        if function.__name__ != "copy_":
            return NotImplemented
        target, source, *options = args
        return source.copy_to(target, *options, **kwargs or {})

    def copy_to(self, target: Tensor, non_blocking: bool = False) -> Tensor:
        for run in self._runs():
            target[run].copy_(self.coding.read(self._place[run]), non_blocking=non_blocking)
        return target

    def _runs(self) -> list[tuple[slice, ...]]:
        whole = Box.whole(tuple(self.shape))
        return [run.slices for run in split_box(whole, _ELEMENTS_AT_ONCE) if run.numel]
