"""Between verl's batches of jagged tensors and pgkit's packed microbatches."""

from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor
from verl.utils import tensordict_utils

from pgkit.arguments import Json
from pgkit.errors import ConfigError
from pgkit.training import TokenValues

_FREE = -1
_COLDEST = 1e-8  # what verl takes for a temperature of 0, as of a sample that only pads a batch


def setting(data: TensorDict, name: str, default: object = None) -> Any:
    return tensordict_utils.get_non_tensor_data(data, name, default)


def refuse_unhonoured_batch(data: TensorDict) -> None:
    if not data["input_ids"].is_nested:
        raise ConfigError("pgkit's engine takes batches without padding. Give pad_mode=no_padding.")
    for name in ("calculate_sum_pi_squared", "distillation_use_topk", "distillation_only"):
        if setting(data, name):
            raise ConfigError(f"pgkit's engine cannot honour {name}=True. Leave it out.")
    if any(tensordict_utils.get(data, "multi_modal_inputs") or ()):
        raise ConfigError("pgkit's engine trains text alone. Leave multi_modal_inputs out.")


def microbatch_of(data: TensorDict, *, with_labels: bool, replay: str | None) -> Json:
    ids, bounds = data["input_ids"].values(), data["input_ids"].offsets()
    microbatch = {"input_ids": ids[None], "cu_seqlens": bounds - bounds[0]}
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
        microbatch["routed_experts"] = _routes(data, bounds.diff().tolist(), replay)[None]
    return microbatch


def _routes(data: TensorDict, lengths: list[int], mode: str) -> Tensor:
    """A rollout engine routes only the tokens before the last one that it generates."""
    if "routed_experts" not in data:
        raise ConfigError(f"router_replay.mode={mode!r} needs routed_experts in the batch. Add it.")
    each = []
    for at, (given, length) in enumerate(
        zip(data["routed_experts"].unbind(), lengths, strict=True)
    ):
        known = length if mode == "R2" else _before_last_generated(data, at, length)
        if not known <= len(given) <= length:
            raise ConfigError(
                f"A sample has {length} tokens and {len(given)} rows of routed_experts."
            )
        each.append(torch.full((length, *given.shape[1:]), _FREE))
        each[-1][:known] = given[:known]
    return torch.cat(each)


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
