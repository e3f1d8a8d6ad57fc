"""verl's two ways to ask for LoRA, as PEFT's fields: `lora_rank`, and Megatron-Bridge's `lora`."""

import fnmatch
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import attrs
import torch
from verl.utils.fs import copy_to_local

from pgkit.arguments import Json, dtype_spelled
from pgkit.errors import ConfigError
from pgkit.families.architecture import Architecture
from pgkit.families.table import ROUTER
from pgkit.families.weights import placed_rows
from pgkit.hf.source import ADAPTER_CONFIG
from pgkit.models.lora import adapters_of
from pgkit.protocols import Model

_DEFAULTS: Json = {
    **{"rank": 0, "adapter_path": None, "type": "lora", "alpha": 32, "dropout": 0.0, "dtype": None},
    **{"exclude_modules": [], "lora_A_init_method": "xavier", "lora_B_init_method": "zero"},
    "target_modules": ["linear_qkv", "linear_proj", "linear_fc1", "linear_fc2"],
    "dropout_position": "pre",
}
_CHOICES = {
    "type": ("lora", "canonical_lora"),
    "lora_A_init_method": ("xavier", "kaiming", "normal"),
    "lora_B_init_method": ("zero",),
}
# They choose a kernel, or belong to the type "vlm_lora".
_WITHOUT_EFFECT = re.compile(r"merge|a2a_experimental|freeze_\w+|sequence_parallel_input_regather")
# The names that "canonical_lora" has for the parts of a fused linear.
_PARTS = {"q_proj": "linear_q", "k_proj": "linear_k", "v_proj": "linear_v"}
_PARTS |= {"gate_proj": "linear_fc1_gate", "up_proj": "linear_fc1_up"}


def _bridge(model: Any) -> Json:
    return _DEFAULTS | dict(model.lora or {})


def adapts(model: Any) -> bool:
    return bool(model.lora_rank or model.lora_adapter_path or _bridge(model)["rank"])


def refuse_unhonoured_lora(model: Any, dtype: object) -> None:
    given = _bridge(model)

    def refusal(name: str, reason: str) -> ConfigError:
        return ConfigError(f"model.lora.{name}={given[name]!r} {reason}.")

    if not given["rank"]:
        for name in _DEFAULTS if adapts(model) else ["adapter_path"]:
            if given[name] != _DEFAULTS[name]:
                raise refusal(name, "is read only with model.lora.rank. Set that, or leave it out")
        return
    if model.lora_rank not in (0, given["rank"]):
        raise refusal("rank", f"contradicts model.lora_rank={model.lora_rank}. Keep one of them")
    for name, choices in _CHOICES.items():
        if given[name] not in choices:
            raise refusal(name, f"cannot be honoured by pgkit's engine. Give one of {choices}")
    for name in given.keys() - _DEFAULTS.keys():
        if given[name] and not _WITHOUT_EFFECT.fullmatch(name):
            raise refusal(name, "cannot be honoured by pgkit's engine. Leave it out")
    if given["dropout"] and given["dropout_position"] != "pre":
        raise refusal("dropout_position", "cannot be honoured by pgkit's engine. Give 'pre'")
    if given["dtype"] and dtype_spelled(given["dtype"]) != dtype_spelled(dtype):
        raise refusal("dtype", f"is not the engine's dtype, {dtype!r}. Leave it out")
    if (path := given["adapter_path"]) and not Path(path, ADAPTER_CONFIG).exists():
        raise refusal(
            "adapter_path",
            f"has no {ADAPTER_CONFIG}, and pgkit cannot read Megatron-Bridge's adapters. Give a "
            "folder in PEFT's form",
        )


def lora_argument(model: Any, shape: Architecture) -> object:
    """For `from_pretrained`. Afterwards, call `rescale_as_bridge`."""
    given = _bridge(model)
    if saved := model.lora_adapter_path or given["adapter_path"]:
        return copy_to_local(saved)
    if given["rank"]:
        start = given["lora_A_init_method"] == "kaiming" or "gaussian"
        fields = {"r": given["rank"], "lora_alpha": given["alpha"], "init_lora_weights": start}
        return fields | {"lora_dropout": given["dropout"]} | _targets(given, shape)
    if not model.lora_rank:
        return None
    names = ("lora_alpha", "target_modules", "target_parameters", "exclude_modules")
    return {"r": model.lora_rank} | {name: model.get(name) for name in names}


@torch.no_grad()
def rescale_as_bridge(chunks: Model, model: Any) -> None:
    """PEFT's Gaussian start has the deviation 1 / rank. Megatron-Bridge's two have others."""
    given = _bridge(model)
    method = given["lora_A_init_method"]
    is_new = given["rank"] and not (model.lora_adapter_path or given["adapter_path"])
    for _, adapter in adapters_of(chunks) if is_new and method != "kaiming" else ():
        rank, inputs = adapter.lora_A.shape
        adapter.lora_A.mul_(rank * (0.2 if method == "normal" else math.sqrt(2 / (rank + inputs))))


def _targets(given: Json, shape: Architecture) -> Json:
    """Each Hugging Face projection in a linear that Megatron-Bridge would adapt."""
    wanted, excluded = given["target_modules"] or [], given["exclude_modules"] or []
    if wanted and excluded:
        raise ConfigError(
            f"model.lora.exclude_modules={excluded} cannot go with target_modules. Give "
            "model.lora.target_modules=[] too."
        )

    def matches(names: list[str], patterns: list[str]) -> bool:
        known = [*names, *(name.rpartition(".")[2] for name in names)]
        return any(fnmatch.filter(known, pattern) for pattern in patterns)

    by_layer = any(map(re.compile(r"\d\.").search, [*wanted, *excluded]))
    found: dict[str, dict[str, None]] = {"target_modules": {}, "target_parameters": {}}
    for field, name, in_megatron in _linears(shape):
        if matches(in_megatron, wanted or ["*.linear_*"]) and not matches(in_megatron, excluded):
            found[field][name if by_layer else name.split(".", 2)[2]] = None
    if not any(found.values()):
        raise ConfigError(
            f"model.lora.target_modules={wanted} and exclude_modules={excluded} leave no linear of "
            f"the model. Name some, such as {_DEFAULTS['target_modules']}."
        )
    return {field: list(names) for field, names in found.items() if names}


def _linears(shape: Architecture) -> Iterator[tuple[str, str, list[str]]]:
    """The field of PEFT's that names it, its name from "layers." on, and its names in Megatron."""
    for placed in placed_rows(attrs.evolve(shape, predictions=0)):
        row, layer = placed.row, placed.address.layer
        is_matrix = len(row.columns) == 1 and row.key.endswith(".weight")
        if layer is None or placed.address.expert or not is_matrix:
            continue
        module = f"decoder.layers.{layer}.{row.key.removesuffix('.weight')}"
        module = module.replace(".experts.experts.", ".experts.")
        holder = module.rpartition(".")[0]
        if row.per_expert or row.key.startswith(ROUTER):
            halves = [f"{module}_{half}" for half in ("gate", "up")] * row.gated
            name = f"layers.{layer}.{row.stacked_name or row.parts[0].name}"
            yield "target_parameters", name, [module, *halves]
            continue
        for name in dict.fromkeys(part.name.removesuffix(".weight") for part in row.parts):
            part = _PARTS.get(name.rpartition(".")[2])
            names = [module, f"{holder}.{part}"] if part else [module]
            yield "target_modules", f"layers.{layer}.{name}", names
