"""Put each Hugging Face weight together from a checkpoint's rows, a base's and an adapter's."""

import functools
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping

import attrs
import torch
from torch import Tensor

from pgkit.arguments import Json
from pgkit.families.architecture import Architecture
from pgkit.families.peft_targets import Target, targets_of
from pgkit.families.weights import Address, Placed, RowRun, Weight, address_of
from pgkit.hf.files import Files
from pgkit.hf.from_checkpoint.stored import StoredWeights
from pgkit.hf.pretrained import in_grid
from pgkit.models.lora import update_of
from pgkit.tensors.box import Box
from pgkit.tensors.sketch import Sketch, sketches

_BLOCK = 1 << 20  # elements that are read at once

Adapters = Mapping[Address, list[tuple[Target, Placed]]]


def adapters_by_address(model: Architecture, lora: Json) -> Adapters:
    found = defaultdict(list)
    for target in targets_of(model, lora):
        for placed in target.placed:
            found[placed.address].append((target, placed))
    return found


def left_out_by_address(saved: Mapping[str, tuple[float, ...]]) -> dict[Address, Sketch]:
    """From a checkpoint's names, such as `decoder.layers.mlp.linear_fc2.weight[3]`."""
    found = {}
    for name, sketch in saved.items():
        key, _, index = name.partition("[")
        found[address_of(key, tuple(map(int, re.findall(r"\d+", index))))] = Sketch(*sketch)
    return found


@attrs.define(eq=False)
class Assembly:
    """It holds one weight, and one block of Megatron's rows.

    Attributes:
        dtype: The one that the model was trained in.
        left_out: A sketch of each frozen weight that the checkpoint does not hold.
        base: The files to take those from.
        adapters: Those to merge.
    """

    stored: StoredWeights
    dtype: torch.dtype
    left_out: Mapping[Address, Sketch]
    base: Files | None
    adapters: Adapters
    _read_from_base: dict[Address, dict[Box, Sketch]] = attrs.Factory(lambda: defaultdict(dict))

    def whole(self, weight: Weight, dtype: torch.dtype) -> Tensor:
        grid = torch.empty(weight.grid, dtype=dtype, device="cpu")
        for run, box in self._blocks(weight):
            if place := self.stored.place(run.address):
                rows = self.stored.read(place, box)
            else:
                rows = self._from_base(weight, run, box)
            part, view = in_grid(run, box, self._merged(run.address, box, rows))
            grid[part.slices] = view
        return grid.view(weight.shape)

    def base_differs(self, weight: Weight) -> bool:
        """Whether the base has other values than are stored. See also `wrong_base`."""
        for run, box in self._blocks(weight):
            loaded = self._from_base(weight, run, box)
            if place := self.stored.place(run.address):
                rows = self.stored.read(place, box)
                trips = (loaded.dtype, torch.bfloat16, torch.float16)
                if not any(rows.equal(loaded.to(dtype).to(rows.dtype)) for dtype in trips):
                    return True
        return False

    def wrong_base(self) -> list[str]:
        """The weights that were left out, and have other values in what was read from the base."""
        wrong = set()
        for address, parts in self._read_from_base.items():
            saved, found = self.left_out[address], functools.reduce(Sketch.joined, parts.values())
            if not (saved.agrees_with(found) or saved.is_rounding_of(found)):
                wrong.add(address.key)
        return sorted(wrong)

    def _blocks(self, weight: Weight) -> Iterator[tuple[RowRun, Box]]:
        for run in weight.runs:
            whole, stop = Box.whole(run.whole), run.start + run.length
            # Megatron's own chunks can only be read whole, so blocks would save nothing.
            most = _BLOCK if self.stored.reader.record else whole.numel
            step = max(most * run.whole[0] // whole.numel, 1)
            for start in range(run.start, stop, step):
                yield run, Box(*run.block).along(0, start, min(step, stop - start))

    def _from_base(self, weight: Weight, run: RowRun, box: Box) -> Tensor:
        """As `from_pretrained` loads them."""
        assert self.base
        dtype = torch.float32 if weight.float32 else self.dtype
        rows = torch.empty(box.shape, dtype=dtype, device="cpu")
        part, view = in_grid(run, box, rows)
        with self.base.reading() as read:  # a file that stays open would stay in memory
            view.copy_(read(weight, part))
        if run.address in self.left_out:
            self._read_from_base[run.address] |= sketches({box: (rows, box)})
        return rows

    def _merged(self, address: Address, box: Box, rows: Tensor) -> Tensor:
        if address not in self.adapters:
            return rows
        merged = rows.float()
        for target, placed in self.adapters[address]:
            places = (self.stored.place(target.address(placed, m)) for m in ("lora_A", "lora_B"))
            a, b = (self.stored.read(place) for place in places if place)
            theirs = torch.tensor(target.rows_in(placed)[box.slices[0]], device="cpu")
            own = (theirs >= 0).nonzero().flatten()
            merged.index_add_(0, own, update_of(b[theirs[own]], a, target.scale))
        return merged.type_as(rows)
