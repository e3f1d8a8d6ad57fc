"""The model that verl's configs describe."""

from pathlib import Path
from typing import Any

import attrs
import torch
import torch.distributed as dist

from pgkit import hf, training
from pgkit.arguments import Json, dtype_spelled
from pgkit.collections import ProcessGroupCollection
from pgkit.collections.collective import Collective
from pgkit.errors import ConfigError
from pgkit.families.fields import config_dict, plain_config, read_architecture
from pgkit.families.multimodal import MULTIMODAL
from pgkit.families.registry import WITH_TOWER_ONLY
from pgkit.families.table import LM_HEAD
from pgkit.hf.errors import collective_of
from pgkit.hf.files import TensorHeader, opened, read_headers
from pgkit.hf.source import STEP, ModelFiles
from pgkit.integrations.verl import lora, settings
from pgkit.integrations.verl.hydra import job_settings
from pgkit.training.muon import MUON_NAMES
from pgkit.training.refusals import check_steppable
from pgkit.upstream.megatron.vocabulary import train_pad_token

_ROWS_AT_ONCE = 4096
_ROUTING = ("mlp.router.weight", "mlp.router.bias", "mlp.shared_experts.gate_weight")


def language_of(model: Any) -> list[Any]:
    chunks: list[Any] = model.language if isinstance(model, training.MultimodalModel) else model
    return chunks


@attrs.frozen(eq=False)
class Builder:
    """`model`, `engine` and `optim` are verl's configs."""

    model: Any
    engine: Any
    optim: Any
    groups: ProcessGroupCollection

    def build(self) -> Any:
        """Chunks, or a `MultimodalModel`. They are in DDP unless the engine only runs them."""
        shape = read_architecture(settings.text_config_of(self.model))
        built = self.load(self.model.local_path, lora=lora.lora_argument(self.model, shape))
        chunks = language_of(built)
        lora.rescale_as_bridge(chunks, self.model)
        train_pad_token(chunks)
        if self.engine.forward_only:
            return built
        with Collective.of(self.groups).checking("check a model's settings"):
            for chunk in chunks:
                check_steppable(chunk)  # or else the first step would, after a whole rollout
        self._freeze(built)
        return training.wrap_model(built, ddp_config=settings.ddp_fields(self.engine, self.optim))

    def load(self, path: str | Path, **options: Any) -> Any:
        """Without DDP."""
        is_critic, vision = self.model.model_type == "value_model", self._loads_tower()
        described = (plain_config if vision else config_dict)(self.model.hf_config)
        if not is_critic and self._has_own_output_layer(path):
            described = _untied(described)
        return hf.from_pretrained(
            path,
            groups=self.groups,
            dtype=self.engine.dtype,
            megatron_config=settings.megatron_fields(self.engine, self.model, self.groups.device),
            hf_config=described if vision else described | {"classifier_dropout": 0.0},
            head="value" if is_critic else None,
            vision=vision or None,
            wrap_with_ddp=False,
            **options,
        )

    def why_no_tower(self) -> str | None:
        if (kind := self.model.hf_config.model_type) not in MULTIMODAL:
            return f"for model_type={kind!r}"
        if self.model.model_type == "value_model":
            return "in a critic"
        if self.engine.forward_only:
            return None
        if dtype_spelled(self.engine.dtype) == "float16":
            return "with dtype='float16'"
        name = settings.optimizer_fields(self.optim, self.engine.dtype)["optimizer"]
        return f"with optim.optimizer={name!r}" if name in MUON_NAMES else None

    def _loads_tower(self) -> bool:
        reason, kind = self.why_no_tower(), self.model.hf_config.model_type
        if reason and kind in WITH_TOWER_ONLY:
            raise ConfigError(
                f"A {kind} model loads only with its vision tower, and pgkit's engine has none "
                f"{reason}. Change that, or give a text model."
            )
        return not reason

    def _has_own_output_layer(self, path: str | Path) -> bool:
        """transformers leaves two tensors apart if they differ, whatever the config says."""
        text, collective = settings.text_config_of(self.model), collective_of(self.groups)
        if not read_architecture(text).tied:
            return False
        files = ModelFiles.find(path, None, collective)
        paths = files.weight_files(text.get("transformers_weights"))

        def compare() -> bool:
            headers = read_headers(paths) if dist.get_rank() == self.groups.layout.ranks[0] else {}
            pair = [headers.get(name) for name in ("model.embed_tokens.weight", LM_HEAD)]
            return all(pair) and _differ(*filter(None, pair))

        return bool(collective.step(STEP, compare, any))

    def _freeze(self, built: Any) -> None:
        frozen = settings.freezes_routers(self.engine, self.model)
        for chunk in language_of(built):
            for name, parameter in chunk.named_parameters():
                if frozen and "decoder." in name and name.endswith(_ROUTING):
                    parameter.requires_grad_(False)
                # verl clips the detached layers of multi-token prediction with all others.
                vars(parameter).pop("grad_norm_group", None)
            layers = getattr(training.unwrap_model(chunk), "mtp", None)
            if layers is not None and not self.model.mtp.enable_train:
                for module in layers.requires_grad_(False).modules():
                    if hasattr(module, "frozen_expert_bias"):
                        module.frozen_expert_bias = True
        tower_stays = job_settings(self.engine)["actor_rollout_ref.actor.freeze_vision_tower"]
        if tower_stays and isinstance(built, training.MultimodalModel):
            built.encoders["vision"].requires_grad_(False)


def _untied(described: Json) -> Json:
    untied: Json = {"tie_word_embeddings": False}
    text = described.get("text_config")
    return described | untied | ({"text_config": text | untied} if isinstance(text, dict) else {})


def _differ(first: TensorHeader, second: TensorHeader) -> bool:
    with opened(first.path) as one, opened(second.path) as other:
        tensors = one.get_slice(first.name), other.get_slice(second.name)
        return first.shape != second.shape or not all(
            torch.equal(*(tensor[start : start + _ROWS_AT_ONCE] for tensor in tensors))
            for start in range(0, first.shape[0], _ROWS_AT_ONCE)
        )
