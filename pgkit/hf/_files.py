"""Read slices of weights out of safetensors files."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import attrs
import torch

from pgkit._core.families.weights import Stored, Weight
from pgkit._core.shards.box import Box
from pgkit._errors import listed
from pgkit.hf._errors import PretrainedError, extra

_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float64}
_DERIVED = "rotary_emb.inv_freq"  # transformers once saved it, and has always recomputed it
_CHECK = "Check that the config and the weights are of one model."


@attrs.frozen
class TensorHeader:
    path: Path
    shape: tuple[int, ...]
    dtype: str


@attrs.frozen
class Files:
    """Files that hold exactly a model's weights, as their headers show.

    Attributes:
        places: For each weight's name, where it is. A tied embedding may be there twice.
    """

    entries: dict[str, TensorHeader]
    places: dict[str, list[Stored]]

    @classmethod
    def check(cls, paths: Sequence[Path], weights: Sequence[Weight], model: str) -> Self:
        entries: dict[str, TensorHeader] = {}
        for path in paths:
            with opened(path) as file:
                for name in file.keys():  # noqa: SIM118
                    if name in entries:
                        raise PretrainedError(
                            f"{name} is in both {entries[name].path} and {path}. {_CHECK}"
                        )
                    header = file.get_slice(name)
                    entries[name] = TensorHeader(
                        path, tuple(header.get_shape()), header.get_dtype()
                    )
        places = {w.name: [place for place in w.places if place.name in entries] for w in weights}
        used = {place.name: place.shape for found in places.values() for place in found}
        missing = [name for name, found in places.items() if not found]
        unexpected = [name for name in entries if name not in used and not name.endswith(_DERIVED)]
        problems = [f"lacks {listed(missing, 4)}"] if missing else []
        problems += [f"has unexpected tensors: {listed(unexpected, 4)}"] if unexpected else []
        if problems:
            raise PretrainedError(f"{model} {', and '.join(problems)}. {_CHECK}")
        for name, shape in used.items():
            entry = entries[name]
            if entry.shape != shape:
                raise PretrainedError(
                    f"{name} is {list(entry.shape)} in {entry.path}, and the config makes it "
                    f"{list(shape)}. {_CHECK}"
                )
            if entry.dtype not in _DTYPES:
                raise PretrainedError(
                    f"{name} is stored as {entry.dtype} in {entry.path}. Use the unquantized model."
                )
        return cls(entries, places)

    def entry(self, weight: Weight) -> TensorHeader:
        return self.entries[self.places[weight.name][0].name]

    def dtype(self, weight: Weight) -> torch.dtype:
        return _DTYPES[self.entry(weight).dtype]

    def read(self, file: object, weight: Weight, box: Box) -> torch.Tensor:
        """`box` of `weight`. `file` is that of its entry, opened."""
        place, *copies = self.places[weight.name]
        values = _slice(file, place, box)
        for copy in copies:
            with opened(self.entries[copy.name].path) as other:
                if not _slice(other, copy, box).equal(values):
                    raise PretrainedError(
                        f"{place.name} and {copy.name} differ, and the config makes them one "
                        "tensor. If the output layer is its own, set tie_word_embeddings to false."
                    )
        return values


def opened(path: Path) -> contextlib.AbstractContextManager[Any]:
    safetensors = extra("safetensors")
    try:
        file: contextlib.AbstractContextManager[object] = safetensors.safe_open(path, "pt")
    except (OSError, safetensors.SafetensorError) as error:
        raise PretrainedError(f"Cannot read {path}: {error}. Download or copy it again.") from error
    return file


def _slice(file: Any, place: Stored, box: Box) -> torch.Tensor:
    stacked = len(place.shape) - len(box.shape)
    starts, lengths = (0,) * stacked + box.offset, (1,) * stacked + box.shape
    offset = tuple(a + b for a, b in zip(place.offset, starts, strict=True))
    index = Box(offset, lengths).slices_in(Box.whole(place.shape))
    values: torch.Tensor = file.get_slice(place.name)[index]
    return values.reshape(box.shape)
