"""Send tensors of any shapes and dtypes between members, in one all-to-all."""

import math
from collections.abc import Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from pgkit.collections.members import Members
from pgkit.upstream.torch.copies import to_device

Form = tuple[tuple[int, ...], torch.dtype]
_ALIGNMENT = 16


def swap(
    members: Members, sent: Mapping[int, Sequence[Tensor]], expected: Mapping[int, Sequence[Form]]
) -> dict[int, list[Tensor]]:
    """All members call it. Each mapping is by the global rank at the other end, which may be this
    one. What comes back is on the device, and has no history."""
    rank, device = dist.get_rank(), members.device
    got = {rank: [to_device(t.detach(), device) for t in sent[rank]]} if rank in sent else {}
    if len(members.ranks) == 1:
        return got
    group = members.group()
    peers = dist.get_process_group_ranks(group)
    leaving = [() if peer == rank else sent.get(peer, ()) for peer in peers]
    outbox, out_sizes, slots = _box(
        [[(tuple(t.shape), t.dtype) for t in ts] for ts in leaving], device
    )
    for tensors, places in zip(leaving, slots, strict=True):
        for tensor, place in zip(tensors, places, strict=True):
            place.copy_(to_device(tensor.detach(), device))
    coming = [() if peer == rank else expected.get(peer, ()) for peer in peers]
    inbox, in_sizes, arrived = _box(coming, device)
    dist.all_to_all_single(inbox, outbox, in_sizes, out_sizes, group=group)
    return got | {peer: tensors for peer, tensors in zip(peers, arrived, strict=True) if tensors}


def _box(
    forms: Sequence[Sequence[Form]], device: torch.device
) -> tuple[Tensor, list[int], list[list[Tensor]]]:
    """Bytes for every peer's tensors, how many are each peer's, and the tensors as views."""

    def length(form: Form) -> int:
        return math.prod(form[0]) * form[1].itemsize

    def padded(form: Form) -> int:
        return -(-length(form) // _ALIGNMENT) * _ALIGNMENT

    sizes = [sum(map(padded, own)) for own in forms]
    memory, at = torch.empty(sum(sizes), dtype=torch.uint8, device=device), 0
    views: list[list[Tensor]] = [[] for _ in forms]
    for own, found in zip(forms, views, strict=True):
        for form in own:
            # With `.data`, a change to one tensor does not count for autograd as one to all.
            found.append(memory[at : at + length(form)].view(form[1]).view(form[0]).data)
            at += padded(form)
    return memory, sizes, views
