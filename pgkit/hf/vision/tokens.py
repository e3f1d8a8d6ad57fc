"""What a language model must know about the tokens of images, beyond their embeddings."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import attrs
import torch
from torch import Tensor

from pgkit.errors import ConfigError
from pgkit.hf.vision.towers import IMAGE_KEYS, VIDEO_KEYS, read_grids
from pgkit.models.layers.multimodal_rotary import POSITIONS
from pgkit.training.microbatch import Microbatch
from pgkit.training.placement import Placement

_TEXT, _IMAGE, _VIDEO = range(3)  # as a processor's token types number them
_SECONDS = "second_per_grid_ts"
_AS_RETURNED = "Give the sample as the model's processor returns it, and do not truncate it."


class _Run(NamedTuple):
    """Neighbouring tokens of one kind. `start` counts in the microbatch's real tokens."""

    kind: int
    start: int
    length: int


def _sequences(microbatch: Microbatch, token_ids: tuple[int, ...], key: str) -> list[list[_Run]]:
    """The runs of each sequence, or nothing if all are text. `key` has the tokens' types."""
    ids = microbatch.ids_for_media()
    kinds = torch.zeros_like(ids)
    for kind, token_id in enumerate(token_ids, _IMAGE):
        kinds[ids == token_id] = kind
    types = microbatch.given.get(key)
    if isinstance(types, Tensor) and types.shape == microbatch.input_ids.shape:
        for token in (types.cpu().flatten()[microbatch.kept] != kinds).nonzero()[:1].flatten():
            raise ConfigError(
                f"{key} of {_sample(microbatch, int(token))} does not mark its placeholders in "
                f"input_ids, which are {list(token_ids)}. Correct it, or leave it out."
            )
    sequences: list[list[_Run]] = []
    start = 0
    for sequence in kinds.split(microbatch.real_lengths) if kinds.any() else ():
        sequences.append([])
        found, lengths = sequence.unique_consecutive(return_counts=True)
        for kind, length in zip(found.tolist(), lengths.tolist(), strict=True):
            sequences[-1].append(_Run(kind, start, length))
            start += length
    return sequences


def _sample(microbatch: Microbatch, token: int) -> str:
    number = int(microbatch.sequence.flatten()[microbatch.kept[token]])
    indices: Any = microbatch.given.get("sample_indices", ())
    if len(indices) == microbatch.sequences:
        return f"sample {int(indices[number])}"
    return f"sequence {number}"


def _require_length(microbatch: Microbatch, run: _Run, expected: int) -> None:
    if run.length != expected:
        raise ConfigError(
            f"{_sample(microbatch, run.start)} has {run.length} placeholders in a row, and its "
            f"{'image' if run.kind == _IMAGE else 'video'} has {expected} tokens there. "
            f"{_AS_RETURNED}"
        )


def _picked(values: Tensor, microbatch: Microbatch, placement: Placement) -> Tensor:
    """From a value for each real token to those of this rank's slots."""
    whole = values.new_zeros(microbatch.input_ids.numel(), *values.shape[1:])
    whole[microbatch.kept] = values
    return placement.pick(whole.unflatten(0, microbatch.input_ids.shape))


def _entries(given: Mapping[str, object], key: str) -> list[Any]:
    """`pack` lists each sample's value."""
    value = given.get(key)
    values = value if isinstance(value, list) and "sample_indices" in given else [value]
    return [each for each in values if each is not None]


@attrs.frozen
class GridPositions:
    """Qwen's positions: a time, a row and a column, which are all equal in text.

    Attributes:
        token_ids: The placeholders of images and of videos.
        per_second: How far a second of video moves the time, or `None` if each frame is placed as
            an image is.
    """

    token_ids: tuple[int, int]
    merge: int
    per_second: float | None

    def __call__(self, microbatch: Microbatch, placement: Placement) -> dict[str, object]:
        if not (sequences := _sequences(microbatch, self.token_ids, "mm_token_type_ids")):
            return {}
        images = ((grid, 1.0) for grid in self._grids(microbatch.given, IMAGE_KEYS[1]))
        items = {_IMAGE: images, _VIDEO: self._videos(microbatch.given)}
        positions = []
        for runs in sequences:
            first = 0
            for run in runs:
                if run.kind == _TEXT:
                    own = torch.arange(run.length)[:, None].expand(-1, 3)
                else:
                    (frames, rows, columns), step = next(items[run.kind], ([0, 0, 0], 1.0))
                    _require_length(microbatch, run, frames * rows * columns)
                    times = (torch.arange(frames) * step).long()
                    own = torch.cartesian_prod(times, torch.arange(rows), torch.arange(columns))
                positions.append(first + own)
                first += int(own.max()) + 1
        return {POSITIONS: _picked(torch.cat(positions), microbatch, placement)}

    def _grids(self, given: Mapping[str, object], key: str) -> list[list[int]]:
        """In tokens."""
        each = (read_grids(key, value, self.merge).tolist() for value in _entries(given, key))
        return [[t, h // self.merge, w // self.merge] for t, h, w in itertools.chain(*each)]

    def _videos(self, given: Mapping[str, object]) -> Iterator[tuple[list[int], Any]]:
        """The grid of each run, and how far each of its frames moves the time."""
        grids = self._grids(given, VIDEO_KEYS[1])
        if self.per_second is None:
            return (([1, h, w], 1.0) for frames, h, w in grids for _ in range(frames))
        listed = (torch.as_tensor(each).cpu().flatten() for each in _entries(given, _SECONDS))
        seconds = list(itertools.chain(*listed)) or [1.0] * len(grids)
        if len(seconds) != len(grids) or not all(0 <= each < torch.inf for each in seconds):
            raise ConfigError(
                f"{_SECONDS} is {list(map(float, seconds))}, and there are {len(grids)} videos. "
                "Give a duration for each, as the model's processor does."
            )
        return zip(grids, (self.per_second * each for each in seconds), strict=True)


@attrs.frozen
class SeenAhead:
    """Gemma's attention mask: for each token, how many later ones are of the same image."""

    token_id: int
    tokens_per_image: int

    def __call__(self, microbatch: Microbatch, placement: Placement) -> dict[str, object]:
        if not (sequences := _sequences(microbatch, (self.token_id,), "token_type_ids")):
            return {}
        ahead = torch.zeros_like(microbatch.kept)
        for run in (run for run in itertools.chain(*sequences) if run.kind == _IMAGE):
            _require_length(microbatch, run, self.tokens_per_image)
            ahead[run.start : run.start + run.length] = torch.arange(run.length).flip(0)
        return {"attention_mask": _picked(ahead, microbatch, placement)}
