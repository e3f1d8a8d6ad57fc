"""Keep tensors on the host for a while, and bring them back."""

import weakref
from collections import defaultdict
from collections.abc import Iterable

import attrs
import numpy as np
import torch
from torch import Tensor, UntypedStorage

from pgkit.models.pinned import host_copy
from pgkit.upstream.torch.copies import Copies

HOST = torch.device("cpu")


@attrs.frozen(eq=False)
class _Moved:
    """One storage's bytes on the host, and the tensors that view them there.

    Nothing is freed by force: the old storage goes when its last user does. If one is left that
    Python cannot see, such as autograd, the bytes return to that same storage.

    Attributes:
        views: Each tensor, and the place on the host that it was given.
        kept: The old storage, if NumPy may point into it.
        dead: Whether the bytes were dropped. `host` is then zeros in untouched pages, which take
            no memory.
    """

    host: Tensor
    views: list[tuple[Tensor, Tensor]]
    old: "weakref.ref[UntypedStorage]"
    kept: UntypedStorage | None
    dead: bool

    @classmethod
    def of(
        cls, tensor: Tensor, viewers: Iterable[Tensor], copies: Copies, *, dead: bool = False
    ) -> "_Moved":
        storage = tensor.untyped_storage()
        if dead:
            host = torch.from_numpy(np.zeros(storage.nbytes(), np.uint8))
        else:
            host = host_copy(_bytes_of(storage), copies)
        views = [(each, _placed_like(each, host)) for each in _distinct(viewers)]
        for each, place in views:
            each.data = place
        kept = None if storage.resizable() else storage
        return cls(host, views, weakref.ref(storage), kept, dead)

    def bring_back(self, device: torch.device, copies: Copies) -> None:
        storage = self.old()
        memory = (
            torch.empty_like(self.host, device=device) if storage is None else _bytes_of(storage)
        )
        if self.dead:
            memory.zero_()
        else:
            copies.copy(memory, self.host)
        for tensor, place in self.views:
            if _is_at(tensor, place):
                tensor.data = _placed_like(place, memory)


@attrs.define
class Offloaded:
    """Tensors that are on the host, and how to bring them back.

    Every view of their memory goes with them: DDP's buckets, the optimizer's shards, and whatever
    the user took, such as a `state_dict()`.

    Attributes:
        emptied: Each flat buffer, and its copy. It is empty meanwhile, as Megatron and verl expect.
        loose: Tensors that come back by themselves, if they are still on the host.
    """

    device: torch.device
    emptied: list[tuple[Tensor, Tensor]] = attrs.Factory(list)
    loose: list[Tensor] = attrs.Factory(list)
    _moved: list[_Moved] = attrs.Factory(list)
    _places: list[tuple[Tensor, Tensor]] = attrs.Factory(list)  # in a flat buffer's copy
    _alone: list[tuple[Tensor, Tensor]] = attrs.Factory(list)

    @torch.inference_mode(False)
    def take(
        self,
        flats: Iterable[Tensor],
        tensors: Iterable[Tensor],
        viewers: dict[int, list[Tensor]],
        *,
        dead: bool = False,
    ) -> None:
        """`viewers` has the process's tensors, under the `id` of their storage.

        Flat buffers that are `dead` are not copied, and come back as zeros.
        """
        own, copies = defaultdict(list), Copies()
        for tensor in _distinct(tensors):
            if tensor.device == self.device:
                own[id(tensor.untyped_storage())].append(tensor)
        for flat in (flat for flat in flats if flat.numel()):
            key = id(flat.untyped_storage())
            inside = own.pop(key, [])
            views = [flat, *inside, *viewers.pop(key, [])]
            self._moved.append(_Moved.of(flat, views, copies, dead=dead))
            self._places += [(tensor, tensor.data) for tensor in inside]
            self.emptied.append((flat, flat.data))
            flat.data = torch.empty(0, dtype=flat.dtype, device=self.device)
        for key, sharing in own.items():
            if _moves_whole(sharing, others := viewers.pop(key, [])):
                self._moved.append(_Moved.of(sharing[0], [*sharing, *others], copies))
                self._alone += [(tensor, tensor.data) for tensor in sharing]
                continue
            for tensor in sharing:
                self.loose.append(tensor)
                tensor.data = host_copy(tensor, copies)
        copies.wait()

    @torch.inference_mode(False)
    def bring_back(self) -> None:
        # Whoever assigned to `.data` meanwhile has written to the tensor.
        replaced = [tensor for tensor, place in self._alone if not _is_at(tensor, place)]
        for tensor, place in self._places:
            if not _is_at(tensor, place):
                tensor.data = place.copy_(tensor.data)
        for flat, host in self.emptied:
            flat.data = host
        copies = Copies()
        for moved in self._moved:
            moved.bring_back(self.device, copies)
        for tensor in (*self.loose, *replaced):
            tensor.data = copies.copy(
                torch.empty_like(tensor.data, device=self.device), tensor.data
            )
        copies.wait()


def _moves_whole(sharing: list[Tensor], viewers: list[Tensor]) -> bool:
    """Not if the storage is a file's, holds more than these, or is another model's too."""
    storage, own = sharing[0].untyped_storage(), set(map(id, sharing))
    return (
        all(type(tensor) in (Tensor, torch.nn.Parameter) for tensor in sharing)
        and storage.resizable()
        and 0 < storage.nbytes() <= sum(tensor.nbytes for tensor in sharing)
        and all(id(each) in own for each in viewers if isinstance(each, torch.nn.Parameter))
    )


def _distinct(tensors: Iterable[Tensor]) -> Iterable[Tensor]:
    return {id(tensor): tensor for tensor in tensors}.values()


def _bytes_of(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _placed_like(view: Tensor, memory: Tensor) -> Tensor:
    placed = torch.empty(0, dtype=view.dtype, device=memory.device)
    return placed.set_(memory.untyped_storage(), view.storage_offset(), view.shape, view.stride())


def _is_at(tensor: Tensor, place: Tensor) -> bool:
    return tensor.device == place.device and tensor.data.is_set_to(place)


def storage_address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def same_place(view: Tensor, flat: Tensor, copy: Tensor) -> Tensor:
    """The view of `copy` that `view` is of `flat`."""
    return copy.as_strided(view.shape, view.stride(), view.storage_offset() - flat.storage_offset())
