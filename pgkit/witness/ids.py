"""Check ids, and line them up with activations."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from pgkit.collections.resolve import get_pg_size
from pgkit.errors import ConfigError
from pgkit.kernels.zigzag import context_places

NO_ID = -1


class SharedIds(NamedTuple):
    """For one row in which a slot stands for several samples' tokens: each one's id and slot."""

    ids: Tensor
    slots: Tensor

    def within(self, first: int, count: int) -> "SharedIds":
        """For `count` slots from `first` on."""
        slots = (self.slots - first).clamp(0, count - 1)
        return SharedIds(self.ids.where(slots == self.slots - first, NO_ID), slots)


def check_range(name: str, ids: Tensor, capacity: int) -> None:
    if len(outside := ids[(ids < NO_ID) | (ids >= capacity)]):
        raise ConfigError(
            f"{name} holds {int(outside[0])}, and the witness's capacity is {capacity}. Give ids "
            f"from allocate(), which are 0 to {capacity - 1}, or {NO_ID} for none."
        )


def check_tensor(ids: object) -> Tensor:
    """`witness_ids` as a [batch, sequence] tensor of int64."""
    if not isinstance(ids, Tensor) or ids.dim() != 2:
        found = f"shape {list(ids.shape)}" if isinstance(ids, Tensor) else type(ids).__name__
        raise ConfigError(
            f"witness_ids is of {found}. Give a [batch, sequence] tensor. For one id a row, that "
            "is torch.tensor(ids)[:, None].expand_as(input_ids)."
        )
    if ids.is_floating_point() or ids.dtype == torch.bool:
        raise ConfigError(f"witness_ids has dtype {ids.dtype}. Give integers.")
    return ids.long()


def check_shape(ids: Tensor, shape: tuple[int, ...]) -> None:
    if ids.shape != shape:
        raise ConfigError(
            f"witness_ids has shape {list(ids.shape)}. Give it that of input_ids, {list(shape)}, "
            "which is [batch, sequence]."
        )


def expected_mask(expected: Iterable[int] | Tensor, capacity: int) -> Tensor:
    """Which of the `capacity` ids are among `expected`."""
    try:
        ids = expected if isinstance(expected, Tensor) else torch.tensor(list(expected))
    except (TypeError, ValueError, RuntimeError) as error:
        raise ConfigError(f"expected_ids cannot be read: {error}. Give a list of ints.") from None
    if ids.numel() and (ids.is_floating_point() or ids.dtype == torch.bool):
        raise ConfigError(f"expected_ids has dtype {ids.dtype}. Give integers.")
    ids = ids.cpu().long().flatten()
    check_range("expected_ids", ids, capacity)
    return torch.zeros(capacity, dtype=torch.bool).index_fill_(0, ids[ids != NO_ID], True)


def like_activations(
    ids: Tensor,
    shape: Sequence[int],
    cp: ProcessGroup,
    sp: ProcessGroup | None,
    bounds: Tensor | None,
) -> Tensor:
    """From [batch, sequence] to the [sequence, batch] of this CP rank's activations of `shape`.

    The ids are this CP rank's, as `input_ids` are, or all of them. `bounds` are those of packed
    sequences before the CP split. `sp` is the TP group, if it splits the activations further.
    """
    slots, rows = shape[0] * get_pg_size(sp), shape[1]
    if cp.size() > 1 and ids.shape == (rows, slots * cp.size()):
        lengths = [ids.size(1)] if bounds is None else bounds.diff().tolist()
        ids = ids[:, context_places(lengths, cp.size())[cp.rank()].to(ids.device)]
    check_shape(ids, (rows, slots))
    return ids.T
