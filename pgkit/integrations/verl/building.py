"""The model that verl's configs describe."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import attrs
import torch
import torch.distributed as dist

from pgkit import hf, training
from pgkit.arguments import Json, as_flag, dtype_spelled
from pgkit.collections import ProcessGroupCollection
from pgkit.collections.collective import Collective
from pgkit.errors import ConfigError
from pgkit.families.fields import config_dict, plain_config, read_architecture
from pgkit.families.multimodal import MULTIMODAL
from pgkit.families.registry import WITH_TOWER_ONLY
from pgkit.families.table import LM_HEAD
from pgkit.hf.errors import collective_of
from pgkit.hf.files import TensorHeader, opened, read_headers
from pgkit.hf.source import STEP, LenientFolder, ModelFiles
from pgkit.integrations.verl import lora, model_folder, settings
from pgkit.integrations.verl.adapters import RolloutAdapter, fields_for_rollout
from pgkit.integrations.verl.dataset import media_in_data
from pgkit.integrations.verl.hydra import job_settings, uses_vllm
from pgkit.training.muon import MUON_NAMES
from pgkit.training.refusals import check_steppable
from pgkit.upstream.megatron.vocabulary import train_pad_token

_ROWS_AT_ONCE = 4096
_ROUTING = ("mlp.router.weight", "mlp.router.bias", "mlp.shared_experts.gate_weight")


def language_of(model: Any) -> list[Any]:
    return (model.language or []) if isinstance(model, training.MultimodalModel) else model


@attrs.frozen(eq=False)
class Builder:
    """`model`, `engine` and `optim` are verl's configs."""

    model: Any
    engine: Any
    optim: Any
    groups: ProcessGroupCollection

    def build(self) -> Any:
        """Chunks, or a `MultimodalModel`. They are in DDP unless the engine only runs them."""
        self._refuse_media_without_tower()
        shape = read_architecture(settings.text_config_of(self.model))
        adapter = lora.lora_argument(self.model, shape)
        goes_to_vllm = adapter is not None and self._sends_adapter() and uses_vllm(self.engine)
        if goes_to_vllm and isinstance(adapter, dict):
            adapter = fields_for_rollout(adapter, shape, multimodal=self._loads_tower())
        built = self.load(self.model.local_path, lora=adapter)
        if goes_to_vllm:
            load_format = job_settings(self.engine)["actor_rollout_ref.rollout.load_format"]
            rank = self.model.lora.get("rank") or self.model.lora_rank
            RolloutAdapter(built).require_fit(rank, load_format)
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

    def load(self, path: str | Path, lora: object = None, **options: Any) -> Any:
        """Without DDP. It computes what the model that transformers loads from there does."""
        folder, is_critic = Path(path), self.model.model_type == "value_model"
        with collective_of(self.groups).checking(STEP):
            merges = model_folder.has_other_adapter(folder, lora)
            if merges and lora and self._sends_adapter():
                raise ConfigError(
                    f"{folder} holds an adapter beside the model, which the rollout's base would "
                    "lack. Name it as model.lora_adapter_path, or set model.lora.merge=True."
                )
            model_folder.note_choices(folder, merges=merges, is_critic=is_critic)
        built = self._load_alone(path, lora=lora, **options)
        if merges:
            adapted = self._load_alone(path, lora=str(path), progress=False)
            model_folder.take_merged(language_of(adapted), language_of(built), self.groups)
        return built

    def _load_alone(self, path: str | Path, **options: Any) -> Any:
        is_critic, vision = self.model.model_type == "value_model", self._loads_tower()
        described = (plain_config if vision else config_dict)(self.model.hf_config)
        if not is_critic and self._has_own_output_layer(path):
            described = _untied(described)
        return hf.from_pretrained(
            _lenient(path),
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
        if not self._files_have_tower:
            return f"in {self.model.local_path}"
        if self.engine.forward_only:
            return None
        if dtype_spelled(self.engine.dtype) == "float16":
            return "with dtype='float16'"
        optimizer = settings.optimizer_fields(self.optim, self.engine.dtype)
        if scale := optimizer.get("loss_scale"):
            return f"with loss_scale={scale!r}"
        name = optimizer["optimizer"]
        return f"with optim.optimizer={name!r}" if name in MUON_NAMES else None

    @functools.cached_property
    def _files_have_tower(self) -> bool:
        prefixes = MULTIMODAL[self.model.hf_config.model_type].tower_prefixes
        return self._in_headers(
            self.model.local_path, lambda headers: any(key.startswith(prefixes) for key in headers)
        )

    def _refuse_media_without_tower(self) -> None:
        if not hasattr(self.model.hf_config, "vision_config"):
            return
        reason = self.why_no_tower()
        with Collective.of(self.groups).checking("look at verl's data"):
            if (
                reason
                and dist.get_rank() == 0
                and (said := media_in_data(job_settings(self.engine)))
            ):
                raise ConfigError(
                    f"{said}, and pgkit's engine has no vision tower {reason}. Change that, or "
                    "train on text."
                )

    def _sends_adapter(self) -> bool:
        """Whether a rollout takes this model's adapter apart from its base."""
        backend = job_settings(self.engine)["actor_rollout_ref.rollout.checkpoint_engine.backend"]
        is_actor = self.model.model_type != "value_model" and not self.engine.forward_only
        return bool(backend and is_actor and not self.model.lora.get("merge"))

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

        def compare(headers: dict[str, TensorHeader]) -> bool:
            pair = [headers.get(name) for name in ("model.embed_tokens.weight", LM_HEAD)]
            return all(pair) and _differ(*filter(None, pair))

        is_tied = read_architecture(settings.text_config_of(self.model)).tied
        return is_tied and self._in_headers(path, compare)

    def _in_headers(
        self, path: str | Path, test: Callable[[dict[str, TensorHeader]], bool]
    ) -> bool:
        """All members call it, and the first one reads."""
        text, collective = settings.text_config_of(self.model), collective_of(self.groups)
        files = ModelFiles.find(_lenient(path), None, collective)
        paths = files.weight_files(text.get("transformers_weights"))
        first = dist.get_rank() == self.groups.layout.ranks[0]
        return bool(collective.step(STEP, lambda: first and test(read_headers(paths)), any))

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
        name = "actor_rollout_ref.actor.freeze_vision_tower"
        tower_stays = as_flag(name, job_settings(self.engine)[name])
        if tower_stays and isinstance(built, training.MultimodalModel):
            built.encoders["vision"].requires_grad_(False)


def _lenient(path: str | Path) -> str | LenientFolder:
    """A hub name stays one."""
    return LenientFolder(str(path)) if Path(path).expanduser().is_dir() else str(path)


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
