"""`pack` and `unpack` for a model with encoders."""

import functools
import re
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import attrs
import torch
import torch.distributed as dist
from torch import Tensor

from pgkit.collections import ProcessGroupCollection
from pgkit.collections.collective import Collective
from pgkit.collections.members import Members
from pgkit.collections.modules import ModuleGroups
from pgkit.models.parts import LANGUAGE, Groups, members_of_all
from pgkit.training.parts.encoder import Media
from pgkit.training.parts.marks import media_marks
from pgkit.training.parts.together import from_each
from pgkit.training.values import TokenValues, map_values
from pgkit.upstream.torch.copies import to_device

# What processors return, so that these can be packed before there is a model.
_USUAL = re.compile(r"(\w+_)?pixel_values\w*|\w+_grid_thw|second_per_grid_ts")
_ZERO_FOR_TEXT = ("token_type_ids", "mm_token_type_ids")
_media = weakref.WeakKeyDictionary[Members, dict[Sequence[str], Media]]()


def note_media(groups: Groups, media: Iterable[Media]) -> None:
    """Without their `forward`, which may hold the model."""
    by_keys = {tuple(each.keys): attrs.evolve(each, forward=None) for each in media}
    for each in filter(None, (groups, _language_in(groups))):
        _media.setdefault(members_of_all(each), {}).update(by_keys.items())


def has_encoders(groups: ProcessGroupCollection) -> bool:
    return members_of_all(groups) in _media


def hint_at_a_tower(keys: Iterable[object]) -> str:
    """For a refusal of samples that no encoder has claimed."""
    if not any(_USUAL.fullmatch(str(key)) for key in keys):
        return ""
    return " For images, first load the model with from_pretrained(..., vision=True)."


def _language_in(groups: Groups) -> ProcessGroupCollection | None:
    return groups[LANGUAGE] if isinstance(groups, ModuleGroups) else groups


def pack_with_media(
    samples: Any, groups: Groups, pack: Callable[..., list[Any]]
) -> list[dict[str, Any]]:
    """`pack` gets the text, `media_marks` as a function of the ids, and the collection.

    Each key of the media becomes a list, with `None` for a sample without it.
    """
    members, microbatches = members_of_all(groups), []
    with Collective(members).checking("read samples and their media"):
        language, known = _language_in(groups), list(_media.get(members, {}).values())
        keys, claimed = set(), {key for each in known for key in each.keys}
        if is_list := isinstance(samples, Iterable) and not isinstance(samples, Mapping):
            samples = list(samples)
        text, media = samples, []
        if is_list and all(isinstance(sample, Mapping) for sample in samples):  # or `pack` refuses
            present = {key for sample in samples for key in sample}
            keys = {key for key in present if key in claimed or _USUAL.fullmatch(str(key))}
            text = [_text_of(sample, keys, present) for sample in samples]
            media = [{k: each[k] for k in keys if each.get(k) is not None} for each in samples]
    with Collective(members).checking("pack samples and their media"):
        if language is not None:
            microbatches = pack(
                text, functools.partial(media_marks, given=media, known=known), language
            )
    for microbatch in microbatches:
        own = [samples[index] for index in microbatch["sample_indices"].tolist()]
        microbatch |= {key: [sample.get(key) for sample in own] for key in sorted(keys)}
    return microbatches


def _text_of(sample: Mapping[str, Any], media: set[str], present: set[str]) -> dict[str, Any]:
    """A processor gives a batch of one, and may give token types only where there is an image."""
    text = {key: value for key, value in sample.items() if key not in media}
    if not isinstance(ids := text.get("input_ids"), Tensor):
        return text
    for key in present.intersection(_ZERO_FOR_TEXT):
        text.setdefault(key, torch.zeros_like(ids))
    if ids.dim() != 2 or len(ids) != 1:
        return text
    return {
        key: value[0] if isinstance(value, Tensor) and value.shape[:2] == ids.shape else value
        for key, value in text.items()
    }


def unpack_for_all(
    groups: ModuleGroups, unpack: Callable[[ProcessGroupCollection], list[Any]]
) -> list[Any]:
    """The ranks that are not the language model's get the values too."""
    members, values = members_of_all(groups), []
    with Collective(members).checking("unpack values for all modules"):
        language = groups[LANGUAGE]
    with Collective(members).checking("unpack values for all modules"):
        if language is not None:
            values = unpack(language)
    ranks = groups.layouts[LANGUAGE].ranks
    if len(ranks) == len(members.ranks):
        return values
    own = _moved(values, torch.device("cpu")) if dist.get_rank() == ranks[0] else []
    told = from_each(members, own)[ranks[0]]
    return _moved(told, members.device) if language is None else values


def _moved(values: list[Any], device: torch.device) -> list[Any]:
    def move(tensor: Tensor) -> Tensor:
        return to_device(tensor, device).clone()  # a view would be sent with its storage

    return [map_values(move, v) if isinstance(v, TokenValues) else move(v) for v in values]
