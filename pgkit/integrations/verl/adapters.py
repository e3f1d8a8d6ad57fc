"""A model's adapter, in the form and rank that vLLM takes.

vLLM has one scale for all of an adapter, no rank above the one that verl starts it with, and for
most families a separate adapter for each expert, under the names of the makers' files.
"""

from collections import defaultdict
from collections.abc import Iterator

from torch import Tensor

from pgkit import hf
from pgkit.arguments import Json
from pgkit.errors import ConfigError
from pgkit.families.architecture import Architecture
from pgkit.families.peft_config import read_peft_config
from pgkit.families.peft_multimodal import in_multimodal
from pgkit.families.peft_targets import PREFIX, Target, targets_of
from pgkit.hf.export import as_asked
from pgkit.hf.pretrained import names_in_source
from pgkit.models.parts import Parts
from pgkit.protocols import Model

_GATE_UP = r"experts\.gate_up_proj"
# vLLM's `is_3d_moe_weight`, which these have, and so has every MoE with a vision tower.
_TAKEN_FUSED = ("gpt_oss", "qwen3_5_moe_text")
_SHARED_GATE = "shared_expert_gate"
# Latent attention's, which decoding bypasses, and those of Qwen3-Next's delta nets.
_NOT_APPLIED = ("kv_b_proj", "in_proj_qkvz", "in_proj_ba")
# verl starts vLLM for the first of these that is enough, and without LoRA for 0.
_RANKS = (0, 1, 8, 16, 32, 64, 128, 256, 320, 512)
_MERGE = "set model.lora.merge=True"


def fields_for_rollout(fields: Json, shape: Architecture, *, multimodal: bool) -> Json:
    """Without PEFT's doubled rank on experts, and what of "all-linear" vLLM would not apply."""
    if not shape.experts:
        return fields
    excluded = fields.get("exclude_modules") or []
    if fields.get("target_modules") == "all-linear" and not isinstance(excluded, str):
        fields = fields | {"exclude_modules": [*excluded, _SHARED_GATE, *_NOT_APPLIED]}
    if multimodal:  # PEFT adds no more there
        return fields
    targets = targets_of(shape, read_peft_config(fields))
    if any(
        each.name.endswith("experts.gate_up_proj") and each.rank > fields["r"] for each in targets
    ):
        fields = fields | {
            "rank_pattern": {_GATE_UP: fields["r"]},
            "alpha_pattern": {_GATE_UP: fields["lora_alpha"]},
        }
    if fields.get("target_modules") != "all-linear":
        return fields
    kept = [each for each in targets if not _is_router(each)]
    modules = {each.name.rpartition(".")[2] for each in kept if not each.parameter}
    parameters = {each.name.split(".", 3)[3] for each in kept if each.parameter}
    parameters.update(fields.get("target_parameters") or ())
    return fields | {"target_modules": sorted(modules), "target_parameters": sorted(parameters)}


def _is_router(target: Target) -> bool:
    is_weight = target.parameter and not target.placed[0].row.per_expert
    return is_weight or target.name.endswith(_SHARED_GATE)


class RolloutAdapter:
    """Making one does not communicate.

    Attributes:
        config: PEFT's fields for `weights`, whose `lora_B` have the scales in them.
    """

    def __init__(self, model: Model | Parts) -> None:
        source = as_asked(model, None, None, (), False)
        assert source.lora is not None
        self._model, self._shape = model, source.architecture
        self._targets = targets_of(self._shape, source.lora)
        self._named = in_multimodal if isinstance(model, Parts) else names_in_source(model)
        self._is_fused = self._named is in_multimodal or self._shape.family in _TAKEN_FUSED
        rank = max(target.rank for target in self._targets)
        uniform = {"r": rank, "lora_alpha": rank, "use_rslora": False}
        self.config: Json = source.lora | uniform | {"rank_pattern": {}, "alpha_pattern": {}}

    def require_fit(self, given_rank: int, load_format: str) -> None:
        """With a "dummy" `load_format`, verl sends the base too."""
        rollout_rank = next((rank for rank in _RANKS if rank >= given_rank), given_rank)
        if self._shape.experts and "dummy" in load_format:
            raise ConfigError(
                "Once LoRA is on, vLLM fails on the experts' own weights or drops them. Give "
                f"rollout.load_format=auto, so that it reads them at its start, or {_MERGE}."
            )
        for target in self._targets:
            if target.rank > rollout_rank:
                raise ConfigError(
                    f"The adapter of {target.name} has rank {target.rank}, and verl starts the "
                    f"rollout for rank {rollout_rank}. Give LoRA's rank as {self.config['r']}, "
                    f"or {_MERGE}."
                )
            if _is_router(target):
                raise ConfigError(
                    f"vLLM routes without the adapter of {target.name}. Leave routers out of "
                    f"LoRA's targets, or {_MERGE}."
                )
            if (name := target.name.rpartition(".")[2]) in _NOT_APPLIED:
                raise ConfigError(
                    f"vLLM does not apply the adapter of {name} as it is trained. Leave it out of "
                    f"LoRA's targets, or {_MERGE}."
                )

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """All members iterate together."""
        return (
            (self._named(f"{PREFIX}{module}.lora_{letter}.weight"), matrix.contiguous())
            for module, *pair in self._modules(hf.iter_weights(self._model, merge_lora=False))
            for letter, matrix in zip("AB", pair, strict=True)
        )

    def _modules(self, given: Iterator[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor, Tensor]]:
        waiting: dict[str, dict[str, Tensor]] = defaultdict(dict)
        by_stem = {target.stem: target for target in self._targets}
        for name, tensor in given:
            stem, matrix, _ = name.rsplit(".", 2)
            waiting[stem][matrix] = tensor
            if len(waiting[stem]) == 2:
                target, pair = by_stem[stem], waiting.pop(stem)
                yield from self._split(target, pair["lora_A"], pair["lora_B"] * target.scale)
        for target in self._left_out():
            sizes = ((self._shape.experts, target.inputs), (target.outputs, self._shape.experts))
            yield from self._split(target, *map(tensor.new_zeros, sizes))

    def _left_out(self) -> list[Target]:
        """vLLM wants an adapter on both of the experts' matrices, or on neither."""
        adapted = {target.name for target in self._targets if target.placed[0].row.per_expert}
        modules = {name.rpartition(".")[0] for name in adapted}
        both = {f"{module}.{name}" for module in modules for name in ("gate_up_proj", "down_proj")}
        fields = {"target_modules": [], "target_parameters": sorted(both - adapted)}
        return targets_of(self._shape, self.config | fields) if both - adapted else []

    def _split(self, target: Target, a: Tensor, b: Tensor) -> Iterator[tuple[str, Tensor, Tensor]]:
        """In PEFT, experts' `lora_A` follow each other, and their `lora_B` are interleaved."""
        if not target.parameter:
            yield target.name, a, b
        elif self._is_fused and target.placed[0].row.per_expert:
            module, _, name = target.name.rpartition(".")
            yield f"{module}.base_layer" if name == "gate_up_proj" else module, a, b
        else:
            count = len(target.placed)
            for expert, (placed, own_a) in enumerate(
                zip(target.placed, a.chunk(count), strict=True)
            ):
                parts = placed.row.parts
                own_b = b[:, expert::count].split([part.length for part in parts])
                for part, rows in zip(parts, own_b, strict=True):
                    yield placed.name_of(part).removesuffix(".weight"), own_a, rows
