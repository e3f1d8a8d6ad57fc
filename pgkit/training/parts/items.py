"""Find a replica's items, and the placeholders that they are for. It needs no processes."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from pgkit.arguments import as_count
from pgkit.errors import ConfigError
from pgkit.training.microbatch import Microbatch
from pgkit.training.parts.encoder import Encoding, Media
from pgkit.training.parts.plan import ItemRows, ItemSpec
from pgkit.training.sharing.prefixes import numbered_by_content


@attrs.define
class Items:
    """One encoder's, in a replica's microbatches. Their rows are numbered one after another."""

    encoding: Encoding
    specs: list[ItemSpec] = attrs.Factory(list)
    tensors: list[tuple[Tensor, ...]] = attrs.Factory(list)
    _rows: int = 0

    def add(self, microbatch: Microbatch, name: str, computed: Tensor | None = None) -> Tensor:
        """Take a microbatch's items. Gives [batch, sequence]: each token's row, or -1 for text.

        `computed` has the flat indices of the tokens that are not copies of others, if any are.
        An item with none of those is left out.
        """
        ids, kept = microbatch.input_ids, microbatch.kept
        needed = torch.zeros(ids.numel(), dtype=torch.bool)
        needed[kept if computed is None else computed] = True
        rows = torch.full((ids.numel(),), -1)
        samples, sample_of = _samples_of(microbatch, name)
        for number, media in enumerate(self.encoding.media):
            places = kept[microbatch.ids_for_media() == media.token_id]
            counts = torch.bincount(sample_of[places], minlength=len(samples)).tolist()
            for sample, item, size in _matched(media, microbatch.given, samples, counts, name):
                own, places = places[:size], places[size:]
                if not needed[own].any():
                    continue
                forms = tuple((tuple(tensor.shape), tensor.dtype) for tensor in item)
                self.specs.append(ItemSpec(number, size, _cost(media, item, size), forms, sample))
                self.tensors.append(item)
                rows[own] = torch.arange(self._rows, self._rows + size)
                self._rows += size
        return rows.view_as(ids)

    def contents(self) -> Tensor:
        """[rows + 1, 2]: equal for the same row of equal items. The last is for text."""
        sizes = torch.tensor([spec.rows for spec in self.specs], dtype=torch.long)
        items = torch.tensor(numbered_by_content(self.tensors), dtype=torch.long)
        within = torch.arange(self._rows) - (sizes.cumsum(0) - sizes).repeat_interleave(sizes)
        each = torch.stack([items.repeat_interleave(sizes), within], dim=1)
        return torch.cat([each, each.new_full((1, 2), -1)])

    def runs(self, rows: Tensor) -> list[ItemRows]:
        """`rows` are numbers that rise."""
        if not len(rows):
            return []
        sizes = torch.tensor([spec.rows for spec in self.specs])
        ends = sizes.cumsum(0)
        item = torch.searchsorted(ends, rows, right=True)
        within = rows - (ends - sizes)[item]
        breaks = ((rows.diff() != 1) | (item.diff() != 0)).nonzero().flatten() + 1
        first = torch.cat([breaks.new_zeros(1), breaks])
        lengths = first.diff(append=first.new_tensor([len(rows)]))
        columns = (item[first], within[first], within[first] + lengths)
        return [ItemRows(*run) for run in torch.stack(columns, 1).tolist()]


def _samples_of(microbatch: Microbatch, name: str) -> tuple[list[str], Tensor]:
    """What errors call each sample, and for each token which of them it is in."""
    given: Mapping[str, Any] = microbatch.given
    if _is_packed(given):
        sizes = torch.as_tensor(given["cu_seqlens"]).cpu().diff()
        names = [f"Sample {index}" for index in torch.as_tensor(given["sample_indices"]).tolist()]
        return names, torch.arange(len(sizes)).repeat_interleave(sizes)
    names = [f"Sequence {number} of {name}" for number in range(microbatch.sequences)]
    return names, microbatch.sequence.flatten()


def _is_packed(given: Mapping[str, object]) -> bool:
    return given.get("sample_indices") is not None and given.get("cu_seqlens") is not None


def _matched(
    media: Media, given: Mapping[str, Any], samples: list[str], counts: list[int], name: str
) -> Iterator[tuple[str, tuple[Tensor, ...], int]]:
    """Each item with its sample and its rows. `counts` has each sample's placeholders."""
    values = [given.get(key) for key in media.keys]
    present = [value for value in values if value is not None]
    by_sample = _is_packed(given) and all(
        isinstance(value, list) and len(value) == len(samples) for value in present
    )
    waiting = [] if by_sample else items_in(media, values, name.capitalize())[::-1]
    for number, (sample, count) in enumerate(zip(samples, counts, strict=True)):
        own = items_in(media, [v and v[number] for v in values], sample) if by_sample else []
        rows = sum(size for _, size in own)
        while waiting and (rows < count or number == len(samples) - 1):
            own.append(waiting.pop())
            rows += own[-1][1]
        if rows != count:
            raise ConfigError(
                f"{sample} has {count} placeholders (token {media.token_id}), but {len(own)} items "
                f"of {media.keys[0]} with {rows} rows. Give one placeholder for each row, and do "
                "not truncate them."
            )
        yield from ((sample, item, size) for item, size in own)


def items_in(
    media: Media, values: Sequence[Any], holder: str
) -> list[tuple[tuple[Tensor, ...], int]]:
    """Each with its rows."""
    absent = [key for key, value in zip(media.keys, values, strict=True) if _is_absent(value)]
    if len(absent) == len(values):
        return []
    if absent:
        raise ConfigError(f"{holder} has only some of {list(media.keys)}. Add {absent[0]!r}.")
    try:
        parts = media.split(*values) if media.split else zip(*values, strict=True)
        items = [(item,) if isinstance(item, Tensor) else tuple(item) for item in parts]
        for other in (each for item in items for each in item if not isinstance(each, Tensor)):
            raise ConfigError(f"an item holds a {type(other).__name__}. Give tensors.")
        sizes = [media.rows(*item) if callable(media.rows) else media.rows for item in items]
        sizes = [as_count("rows", n.item() if isinstance(n, Tensor) else n) for n in sizes]
    except Exception as error:
        raise ConfigError(
            f"{holder}'s {media.keys[0]} cannot be cut into items: {error}"
        ) from error
    return list(zip(items, sizes, strict=True))


def _is_absent(value: object) -> bool:
    if isinstance(value, Tensor):
        return not value.numel()
    return value is None or (isinstance(value, list | tuple) and not value)


def _cost(media: Media, item: tuple[Tensor, ...], rows: int) -> float:
    cost = float(media.cost(*item) if media.cost else rows)
    if not 0 <= cost < math.inf:
        raise ConfigError(f"An item of {media.keys[0]} has cost={cost}. Give 0 or more.")
    return cost
