"""Between verl's batches of jagged tensors and pgkit's packed microbatches."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from tensordict import NonTensorData, TensorDict
from torch import Tensor
from torch.nn.functional import pad
from verl.utils import tensordict_utils

from pgkit.arguments import Json
from pgkit.errors import ConfigError
from pgkit.hf.vision.towers import IMAGE_KEYS, VIDEO_KEYS
from pgkit.training import TokenValues
from pgkit.training.conventions import SHARE_PREFIXES
from pgkit.training.microbatch import ONLY_TEXT

_MEDIA = (*IMAGE_KEYS, *VIDEO_KEYS, "second_per_grid_ts")
_OF_TEXT = re.compile(r"(mm_)?token_type_ids|images_seqlens")  # pgkit works these out itself
_FREE = -1
_COLDEST = 1e-8  # what verl takes for a temperature of 0, as of a sample that only pads a batch


def setting(data: TensorDict, name: str, default: object = None) -> Any:
    return tensordict_utils.get_non_tensor_data(data, name, default)


def refuse_unhonoured_batch(data: TensorDict, why_no_tower: str | None) -> None:
    if not data["input_ids"].is_nested:
        raise ConfigError("pgkit's engine takes batches without padding. Give pad_mode=no_padding.")
    for name in ("calculate_sum_pi_squared", "distillation_use_topk", "distillation_only"):
        if setting(data, name):
            raise ConfigError(f"pgkit's engine cannot honour {name}=True. Leave it out.")
    media = {key for sample in _processed(data) for key in sample if not _OF_TEXT.fullmatch(key)}
    if media and why_no_tower:
        raise ConfigError(
            f"multi_modal_inputs has {sorted(media)}, and pgkit's engine has no vision tower "
            f"{why_no_tower}. Change that, or train on text."
        )
    if unknown := media - set(_MEDIA):
        raise ConfigError(
            f"multi_modal_inputs has {sorted(unknown)}, which no vision tower takes. Leave it out."
        )


def _processed(data: TensorDict) -> list[Json]:
    """What the processor made of each sample's images and videos."""
    samples = tensordict_utils.get(data, "multi_modal_inputs")
    if isinstance(samples, Mapping):  # tensordict keeps one entry for samples that are all alike
        samples = [samples] * len(data)
    unwrapped = (each.data if isinstance(each, NonTensorData) else each for each in samples or ())
    return [{k: v for k, v in (each or {}).items() if v is not None} for each in unwrapped]


def media_of(data: TensorDict) -> Json:
    """As `pack` gives them, with an entry for each sample."""
    samples = _processed(data)
    present = (key for key in _MEDIA if any(key in sample for sample in samples))
    media = {key: [sample.get(key) for sample in samples] for key in present}
    return media | {"sample_indices": torch.arange(len(samples))} if media else {}


def media_by_sample(data: TensorDict) -> list[Json]:
    return [{key: each[key] for key in _MEDIA if key in each} for each in _processed(data)]


def text_of(data: TensorDict) -> Json:
    """A placeholder that the policy drew, or that a text without media quotes, is only text."""
    has_none = torch.tensor([not each.keys() & set(_MEDIA) for each in _processed(data)] or [True])
    lengths = data["input_ids"].offsets().diff().cpu()
    text = has_none.expand(len(lengths)).repeat_interleave(lengths)[None]
    if not text.all() and "response_mask" in data and "loss_mask" in data:
        text |= counted_labels(data).roll(1).cpu() != 0
    return {ONLY_TEXT: text}


def counted_tokens(data: TensorDict, *, absent: float) -> float:
    if (mask := data.get("loss_mask", None)) is None:
        return absent
    return float((mask.values() if mask.is_nested else mask).sum())


def counted_labels(data: TensorDict) -> Tensor:
    """[1, tokens]: the weight of each token's label. verl's mask may cover only the response."""
    masks, lengths = data["loss_mask"], data["input_ids"].offsets().diff().tolist()
    rows = list(masks.unbind())
    if not masks.is_nested:  # the trainer that pads them
        counts = data["attention_mask"][:, -masks.size(1) :].sum(1).tolist()
        rows = [row[:count] for row, count in zip(rows, counts, strict=True)]
    whole = (pad(row, (length - len(row), 1)) for row, length in zip(rows, lengths, strict=True))
    return torch.cat([each[1:] for each in whole])[None]


def microbatch_of(
    data: TensorDict, *, with_labels: bool, replay: str | None, shares: bool = False
) -> Json:
    ids, bounds = data["input_ids"].values(), data["input_ids"].offsets()
    microbatch = {"input_ids": ids[None], "cu_seqlens": bounds - bounds[0], SHARE_PREFIXES: shares}
    if with_labels:
        microbatch["labels"] = ids.roll(-1)[None]  # verl's losses pass over a sequence's last
        heat = tensordict_utils.get(data, "temperature")
        if isinstance(heat, Tensor | list):
            heat = (
                torch.as_tensor(heat).flatten().cpu().repeat_interleave(bounds.diff().cpu())[None]
            )
        if heat is not None:
            microbatch["temperature"] = torch.as_tensor(heat).float().clamp(min=_COLDEST)
    if replay:
        routes = routes_by_sample(data, replay)
        microbatch["routed_experts"] = torch.cat(list(routes))[None]
    return microbatch


def routes_by_sample(data: TensorDict, mode: str) -> Iterator[Tensor]:
    """A rollout engine routes only the tokens before the last one that it generates."""
    if "routed_experts" not in data:
        raise ConfigError(f"router_replay.mode={mode!r} needs routed_experts in the batch. Add it.")
    lengths = data["input_ids"].offsets().diff().tolist()
    for at, (given, length) in enumerate(
        zip(data["routed_experts"].unbind(), lengths, strict=True)
    ):
        known = length if mode == "R2" else _before_last_generated(data, at, length)
        if not known <= len(given) <= length:
            raise ConfigError(
                f"A sample has {length} tokens and {len(given)} rows of routed_experts."
            )
        routes = torch.full((length, *given.shape[1:]), _FREE)
        routes[:known] = given[:known]
        yield routes


def _before_last_generated(data: TensorDict, at: int, length: int) -> int:
    mask = data["response_mask"][at]
    return length - len(mask) + int(mask.nonzero()[-1]) if mask.any() else 0


def model_output(values: Tensor | TokenValues, microbatch: Json, name: str) -> dict[str, Tensor]:
    outputs: dict[str, Tensor | None]
    if isinstance(values, TokenValues):
        outputs = {name: values.log_probs, "entropy": values.entropy}
        outputs["routed_experts"] = values.routed_experts
    else:
        outputs = {name: values}
    return {
        key: torch.nested.nested_tensor_from_jagged(row[0], microbatch["cu_seqlens"].to(row.device))
        for key, row in outputs.items()
        if row is not None
    }
