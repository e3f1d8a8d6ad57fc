"""Read slices of weights out of safetensors files."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import attrs
import torch

from pgkit.arguments import Json
from pgkit.errors import listed
from pgkit.families.extra import extra
from pgkit.families.peft_targets import PREFIX
from pgkit.families.reads import Fields
from pgkit.families.weights import Stored, Weight
from pgkit.hf.errors import PretrainedError
from pgkit.hf.pickled import PickledFile
from pgkit.hf.quantised import MXFP4_BLOCK, Index, Read, from_mxfp4, from_scaled_fp8
from pgkit.tensors.box import Box

DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float64}
_CHECK = "Check that the config and the weights are of one model."
_TEXT_PART = re.compile(r"^(base_model\.model\.)?(model\.)?language_model\.")
# Beside a multimodal model's text part, these are no tower's and no projector's.
_OF_TEXT = re.compile(r"(model\.)?(layers|embed_tokens|norm|mtp|\w*head|score|classifier)\.")
_EXPONENTS = ("U8", "F8_E8M0")
_SCALES_OF = {"F8_E4M3": (*DTYPES, *_EXPONENTS), "U8": _EXPONENTS}  # by the values' dtype


@attrs.frozen
class TensorHeader:
    """If it has `scales`, `shape` is that of the values, whatever form they are stored in."""

    path: Path
    name: str
    shape: tuple[int, ...]
    dtype: str
    scales: "TensorHeader | None" = None


def read_headers(paths: Sequence[Path]) -> dict[str, TensorHeader]:
    """By the name that each would have in a text model that is not quantised."""
    entries: dict[str, TensorHeader] = {}
    for path in paths:
        with opened(path) as file:
            for name in file.keys():  # noqa: SIM118
                if (key := _TEXT_PART.sub(r"\1\2", name)) in entries:
                    raise PretrainedError(
                        f"{name} is in both {entries[key].path} and {path}. {_CHECK}"
                    )
                header = file.get_slice(name)
                entries[key] = TensorHeader(
                    path, name, tuple(header.get_shape()), header.get_dtype()
                )
    for key, entry in list(entries.items()):
        stem = key.removesuffix("_blocks")
        if entry.dtype == "F8_E4M3" and f"{key}_scale_inv" in entries:
            entries[key] = attrs.evolve(entry, scales=entries.pop(f"{key}_scale_inv"))
        elif stem != key and f"{stem}_scales" in entries and _is_mxfp4(entry):
            experts, outputs, blocks, _ = entries.pop(key).shape
            shape = (experts, blocks * MXFP4_BLOCK, outputs)
            entries[stem] = attrs.evolve(entry, shape=shape, scales=entries.pop(f"{stem}_scales"))
    return entries


def _is_mxfp4(blocks: TensorHeader) -> bool:
    return blocks.dtype == "U8" and blocks.shape[3:] == (MXFP4_BLOCK // 2,)


def scale_block(config: Json) -> tuple[int, int]:
    """The rows and columns that share a scale in FP8."""
    quantised = Fields(config.get("quantization_config") or {}, "quantization_config.")
    block: Any = tuple(quantised.items("weight_block_size")) or (128, 128)
    if len(block) != 2 or not all(type(size) is int and size > 0 for size in block):
        raise quantised.refuse("weight_block_size", "is not valid. Give rows and columns.")
    return block[0], block[1]


def is_derived(name: str) -> bool:
    """transformers once saved the rotary frequencies, and has always recomputed them."""
    return name.endswith("rotary_emb.inv_freq")


@attrs.frozen
class Files:
    """Files that hold exactly a model's weights, as their headers show.

    Attributes:
        places: For each weight's name, where it is. A tied embedding may be there twice.
        skipped: The tensors that are no part of the model.
        block: The rows and columns that share a scale in FP8.
    """

    entries: Mapping[str, TensorHeader]
    places: dict[str, list[Stored]]
    skipped: list[str]
    block: tuple[int, int]

    @classmethod
    def check(
        cls,
        entries: Mapping[str, TensorHeader],
        weights: Sequence[Weight],
        model: str,
        spare: tuple[str, ...] = (),
        block: tuple[int, int] = (128, 128),
    ) -> Self:
        """Tensors whose names start with one of `spare` may be left over."""
        places = {w.name: [place for place in w.places if place.name in entries] for w in weights}
        used = {place.name: place.shape for found in places.values() for place in found}
        missing = [name for name, found in places.items() if not found]
        nested = {name for name, entry in entries.items() if _TEXT_PART.search(entry.name)}
        unused = [name for name in entries if name not in used and not is_derived(name)]
        unexpected = [
            name
            for name in unused
            if not name.startswith(spare)
            and (not nested or name in nested or _OF_TEXT.match(name.removeprefix(PREFIX)))
        ]
        problems = [f"lacks {listed(missing, 4)}"] if missing else []
        problems += [f"has unexpected tensors: {listed(unexpected, 4)}"] if unexpected else []
        if problems:
            raise PretrainedError(f"{model} {', and '.join(problems)}. {_CHECK}")
        for name, shape in used.items():
            entry = entries[name]
            _require_shape(entry, shape)
            if entry.scales and entry.scales.dtype not in _SCALES_OF[entry.dtype]:
                raise PretrainedError(
                    f"{entry.scales.name} is stored as {entry.scales.dtype} in "
                    f"{entry.scales.path}, which is no form of scales. Use the unquantized model."
                )
            if entry.scales and entry.dtype == "U8":
                _require_shape(entry.scales, (shape[0], shape[2], shape[1] // MXFP4_BLOCK))
            elif entry.scales:
                counts = (-(-size // each) for size, each in zip(shape[-2:], block, strict=False))
                _require_shape(entry.scales, (*shape[:-2], *counts))
            elif entry.dtype not in DTYPES:
                raise PretrainedError(
                    f"{name} is stored as {entry.dtype} in {entry.path}. Use the unquantized model."
                )
        return cls(entries, places, unused, block)

    def entry(self, weight: Weight) -> TensorHeader:
        return self.entries[self.places[weight.name][0].name]

    def dtype(self, weight: Weight) -> torch.dtype:
        return DTYPES.get(self.entry(weight).dtype, torch.bfloat16)

    @contextlib.contextmanager
    def reading(self) -> Iterator[Callable[[Weight, Box], torch.Tensor]]:
        """Gives a function that reads a box of a weight's grid. Files stay open until the end."""
        with contextlib.ExitStack() as stack:
            file_at = functools.cache(lambda path: stack.enter_context(opened(path)))

            def raw(entry: TensorHeader) -> Read:
                return file_at(entry.path).get_slice(entry.name).__getitem__  # type: ignore[no-any-return]

            yield functools.partial(self._read, raw)

    def _read(self, raw: Callable[[TensorHeader], Read], weight: Weight, box: Box) -> torch.Tensor:
        def values_at(place: Stored, box: Box) -> torch.Tensor:
            entry, index = self.entries[place.name], _index(place, box)
            if entry.scales is None:
                return raw(entry)(index).reshape(box.shape)
            if entry.dtype == "U8":
                return from_mxfp4(raw(entry), raw(entry.scales), index).reshape(box.shape)
            return from_scaled_fp8(raw(entry), raw(entry.scales), self.block, index).reshape(
                box.shape
            )

        (place, *copies), around = self.places[weight.name], _around(box, weight.inner)
        values = values_at(place, around)
        for copy in copies:
            if not values_at(copy, around).equal(values):
                raise PretrainedError(
                    f"{place.name} and {copy.name} differ, and the config makes them one "
                    "tensor. If the output layer is its own, set tie_word_embeddings to false."
                )
        if weight.inner is None:
            return values
        axis, size = weight.inner
        grid: torch.Tensor = values.unflatten(axis, (-1, size))
        return grid.narrow(axis + 1, box.offset[axis + 1], box.shape[axis + 1])


def opened(path: Path) -> contextlib.AbstractContextManager[Any]:
    if path.suffix == ".bin":
        return contextlib.nullcontext(PickledFile(path))
    safetensors = extra("safetensors")
    try:
        file: contextlib.AbstractContextManager[object] = safetensors.safe_open(path, "pt")
    except (OSError, safetensors.SafetensorError) as error:
        raise PretrainedError(f"Cannot read {path}: {error}. Download or copy it again.") from error
    return file


def _require_shape(entry: TensorHeader, shape: tuple[int, ...]) -> None:
    if entry.shape != shape:
        raise PretrainedError(
            f"{entry.name} is {list(entry.shape)} in {entry.path}, and the config makes it "
            f"{list(shape)}. {_CHECK}"
        )


def _around(box: Box, inner: tuple[int, int] | None) -> Box:
    """The least box of a weight that holds `box` of its grid."""
    if inner is None:
        return box
    axis, size = inner
    return Box(*((*v[:axis], v[axis] * size, *v[axis + 2 :]) for v in (box.offset, box.shape)))


def _index(place: Stored, box: Box) -> Index:
    stacked = len(place.shape) - len(box.shape)
    starts, lengths = (0,) * stacked + box.offset, (1,) * stacked + box.shape
    offset = tuple(a + b for a, b in zip(place.offset, starts, strict=True))
    return Box(offset, lengths).slices
