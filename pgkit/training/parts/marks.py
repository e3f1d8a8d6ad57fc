"""Tell apart, before a step, the placeholders of different items. It needs no processes."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from pgkit.errors import ConfigError
from pgkit.training.parts.encoder import Media
from pgkit.training.parts.items import items_in
from pgkit.training.sharing.prefixes import numbered_by_content
from pgkit.upstream.torch.copies import to_host

_Marked = list[tuple[Tensor | slice, object]]  # some of a sample's tokens, and what they stand for


def media_marks(
    ids: Sequence[Tensor], given: Sequence[Mapping[str, object]], known: Sequence[Media]
) -> list[Tensor]:
    """For each sample, a number for each token, which is equal where the media that it takes are.

    Args:
        ids: Each sample's tokens.
        given: Each sample's keys that are not text.
        known: What the model's encoders take. Where that does not explain a sample's media, all of
            its tokens are marked.
    """
    if not any(given):
        return []
    samples = [_marked(*each, known) for each in zip(to_host(ids), given, strict=True)]
    numbers = iter(numbered_by_content([content for each in samples for _, content in each]))
    marks = [torch.full(each.shape, -1, dtype=torch.int32) for each in ids]
    for own, marked in zip(marks, samples, strict=True):
        for places, _ in marked:
            own[places] = next(numbers)
    return marks


def _marked(ids: Tensor, given: Mapping[str, object], known: Sequence[Media]) -> _Marked:
    claimed = {key for media in known for key in media.keys}
    others = [(key, given[key]) for key in sorted(given.keys() - claimed)]
    whole: _Marked = [(slice(None), [(key, given[key]) for key in sorted(given)])] if given else []
    marked: _Marked = []
    for media in known:
        try:
            items = items_in(media, [given.get(key) for key in media.keys], "A sample")
        except ConfigError:  # the step says what is wrong, and in which sample
            return whole
        places, sizes = (ids == media.token_id).nonzero().flatten(), [size for _, size in items]
        if len(places) != sum(sizes):
            return whole
        marked += zip(places.split(sizes), [(item, others) for item, _ in items], strict=True)
    return whole if others and not marked else marked
