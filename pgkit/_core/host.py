"""Keep tensors on the host for a while, and bring them back."""

from collections.abc import Iterable

import attrs
import torch
from torch import Tensor

from pgkit._core.pinned import host_copy

HOST = torch.device("cpu")


@attrs.define
class Offloaded:
    """Tensors that are on the host, and how to bring them back.

    A flat buffer keeps its storage object, emptied: DDP's buckets and the optimizer's shards are
    views of it, and they are all whole again once it is refilled.
    """

    device: torch.device
    emptied: list[tuple[Tensor, Tensor]] = attrs.Factory(list)
    views: list[tuple[Tensor, Tensor]] = attrs.Factory(list)
    loose: list[Tensor] = attrs.Factory(list)

    def take(self, flats: Iterable[Tensor], tensors: Iterable[Tensor]) -> None:
        hosts = {storage_address(flat): (flat, host_copy(flat)) for flat in flats if flat.numel()}
        for tensor in {id(tensor): tensor for tensor in tensors}.values():
            if storage_address(tensor) in hosts:
                self.views.append((tensor, tensor.data))
                tensor.data = same_place(tensor, *hosts[storage_address(tensor)])
            elif tensor.device == self.device:
                self.loose.append(tensor)
                tensor.data = host_copy(tensor)
        for flat, host in hosts.values():
            self.emptied.append((flat, host))
            if flat.untyped_storage().resizable():  # one on a CPU is not, once NumPy has seen it
                flat.untyped_storage().resize_(0)

    def bring_back(self) -> None:
        for flat, host in self.emptied:
            if (storage := flat.untyped_storage()).resizable():
                storage.resize_(host.nbytes + int(flat.storage_offset()) * flat.itemsize)
            flat.detach().copy_(host)
        for tensor, view in self.views:
            tensor.data = view
        for tensor in self.loose:
            tensor.data = tensor.data.to(self.device, copy=True)


def storage_address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def same_place(view: Tensor, flat: Tensor, copy: Tensor) -> Tensor:
    """The view of `copy` that `view` is of `flat`."""
    return copy.as_strided(view.shape, view.stride(), view.storage_offset() - flat.storage_offset())
