"""With no GPU, tell the host's tensors from the device's, where a program would notice.

A move between the two copies. And for the user's code, `is_cuda` is true unless a tensor is pinned.
Megatron would pick CUDA's kernels.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from pgkit.emulation.cpu import FACTORIES, names_cuda
from pgkit.emulation.no_gpu import is_program
from pgkit.emulation.offloading import is_pinned, pin_memory, staying_pinned
from pgkit.upstream.bindings import Change
from pgkit.upstream.patches import Feature, Scope, patch, under, wrapping

_ON_THE_GPU = "_pgkit_on_the_gpu"  # of a storage, so that its views and `.data` have it too
# They move whatever has the CPU for its device, and so would part weights from their buffers.
_MOVING_IN_PLACE = ("torch.", "megatron.core.", "pgkit.")


def _is_cuda(tensor: Tensor) -> bool:
    module = _module_of(caller := sys._getframe(1))
    own = is_program(caller) and not module.startswith("megatron.")
    return own and tensor.is_cpu and not is_pinned(tensor)


@patch(
    "emulation", Scope.NO_GPU, *under("torch:", "Tensor.is_cuda", "Tensor.pin_memory", "zeros_like")
)
def host_and_device() -> list[Change]:
    """Makes `is_cuda` true for the user's code, unless the tensor is pinned."""
    return [
        (Tensor, {"is_cuda": property(_is_cuda), "pin_memory": pin_memory}),
        (torch, {"zeros_like": staying_pinned(torch.zeros_like)}),
    ]


def _has_plain_memory(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.is_cpu and torch._C._has_storage(tensor)


def _placed_on_the_gpu(tensor: Tensor) -> Tensor:
    if _has_plain_memory(tensor):
        setattr(tensor.untyped_storage(), _ON_THE_GPU, True)
    return tensor


def _is_on_the_host(tensor: Tensor) -> bool:
    """Parameters and what autograd made from them count as the GPU's."""
    if not _has_plain_memory(tensor) or tensor.grad_fn:
        return False
    return not hasattr(tensor.untyped_storage(), _ON_THE_GPU)


def _module_of(caller: FrameType) -> str:
    return str(caller.f_globals.get("__name__"))


def _arrived(moved: Tensor, tensor: Tensor, caller: FrameType) -> Tensor:
    """What a move of `tensor` to a GPU gives, where the CPU's gave `moved`."""
    if moved is not tensor:
        return _placed_on_the_gpu(moved)
    if _is_on_the_host(tensor) and not _module_of(caller).startswith(_MOVING_IN_PLACE):
        return _placed_on_the_gpu(tensor.clone())
    return tensor


def _left(moved: Tensor, tensor: Tensor, caller: FrameType) -> Tensor:
    """What a move to the host gives. Programs keep it as a snapshot."""
    own = moved is tensor and is_program(caller) and not _module_of(caller).startswith("megatron.")
    return tensor.clone() if own else moved


def _moving(move: Callable[..., Tensor], to: str | None = None) -> Callable[..., Tensor]:
    @functools.wraps(move)
    def moving(tensor: Tensor, *args: object, **kwargs: object) -> Tensor:
        moved = move(tensor, *args, **kwargs)
        place = to or (args[0] if args else kwargs.get("device"))
        if names_cuda(place):
            return _arrived(moved, tensor, sys._getframe(1))
        is_host = isinstance(place, str) and place == "cpu"
        return _left(moved, tensor, sys._getframe(1)) if is_host else moved

    return moving


def _moving_module(move: Callable[..., torch.nn.Module], to: str | None = None) -> Any:
    @functools.wraps(move)
    def moving(module: torch.nn.Module, *args: object, **kwargs: object) -> object:
        move(module, *args, **kwargs)
        if names_cuda(to or (args[0] if args else kwargs.get("device"))):
            # Megatron's DDP has a list where other modules have the method `buffers`.
            for tensor in (*module.parameters(), *torch.nn.Module.buffers(module)):
                if not torch.nn.parameter.is_lazy(tensor):
                    _placed_on_the_gpu(tensor.data)
        return module

    return moving


@patch(
    "emulation",
    Scope.NO_GPU,
    *under("torch:Tensor.", "cuda", "cpu", "to"),
    *under("torch.nn:Module.", "cuda", "to"),
)
def copies_between_devices() -> list[Change]:
    """Copies a host's tensor that the program moves to a GPU, and any that it moves to the host. A
    module's weights stay where they are, and count as the GPU's from then on."""
    module = torch.nn.Module
    tensors = {name: _moving(getattr(Tensor, name), name) for name in ("cuda", "cpu")}
    return [
        (Tensor, tensors | {"to": _moving(Tensor.to)}),
        (module, {"cuda": _moving_module(module.cuda, "cuda"), "to": _moving_module(module.to)}),
    ]


@wrapping("emulation", Scope.NO_GPU, *FACTORIES)
def made_on_the_gpu(stock: Any) -> object:
    """Notes the tensors that are made on a GPU, so that a move there leaves them as they are."""
    shares_memory = stock.__name__ in ("as_tensor", "asarray")

    @functools.wraps(stock)
    def make(*args: object, **kwargs: object) -> Tensor:
        made: Tensor = stock(*args, **kwargs)
        if not names_cuda(kwargs.get("device")):
            return made
        return _arrived(made, made, sys._getframe(1)) if shares_memory else _placed_on_the_gpu(made)

    return make


@wrapping(
    "emulation",
    Scope.NO_GPU,
    "torch.utils.data.dataloader:_BaseDataLoaderIter.__init__",
    needed_by=Feature(),
)
def seeds_of_loaders(stock: Any) -> object:
    """Lets a data loader draw its workers' seed without moving the generator, which is the GPU's
    too. A resumed run starts its loader after the load, and would get other dropout."""
    epochs: WeakKeyDictionary[object, int] = WeakKeyDictionary()

    @functools.wraps(stock)
    def start(iterator: Any, loader: Any) -> None:
        state = torch.default_generator.get_state()
        stock(iterator, loader)
        torch.default_generator.set_state(state)
        if loader.generator is None:  # or else two epochs could get one seed
            epochs[loader] = epochs.get(loader, -1) + 1
            vars(iterator)["_base_seed"] ^= epochs[loader] << 16

    return start


@contextlib.contextmanager
def told_apart() -> Iterator[None]:
    """All of these. Each is made while the others hold, since two wrap one name."""
    with host_and_device(), copies_between_devices(), made_on_the_gpu(), seeds_of_loaders():
        yield
