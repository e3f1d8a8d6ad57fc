"""The engine that verl's training worker drives."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from tensordict import TensorDict
from torch import Tensor
from verl.utils import tensordict_utils
from verl.utils.fs import copy_to_local
from verl.workers.engine.base import BaseEngine, EngineRegistry
from verl.workers.engine.utils import detach_tree, postprocess_batch_func, prepare_micro_batches

from pgkit import checkpoint, hf, training
from pgkit.arguments import Json
from pgkit.collections import ProcessGroupCollection
from pgkit.collections.collective import Collective
from pgkit.errors import ConfigError
from pgkit.families.fields import config_dict
from pgkit.hf.lora import changed_base
from pgkit.hf.pretrained import names_in_source
from pgkit.integrations.verl import settings
from pgkit.integrations.verl.batches import (
    microbatch_of,
    model_output,
    refuse_unhonoured_batch,
    setting,
)
from pgkit.integrations.verl.folder import Folder
from pgkit.models.lora import lora_of
from pgkit.models.record import record_of
from pgkit.reshard import Resharder
from pgkit.tensors.view import ModelView
from pgkit.upstream.megatron.vocabulary import train_pad_token

_IN_MANIFEST = {"optimizer": "optimizer", "extra": "rng_state"}


class Engine(BaseEngine):  # type: ignore[misc]
    """verl's actor, reference or critic. Each has a collection, and so a layout, of its own."""

    def __init__(
        self, model_config: Any, engine_config: Any, optimizer_config: Any, checkpoint_config: Any
    ) -> None:
        settings.refuse_unhonoured(
            model=model_config,
            engine=engine_config,
            optim=optimizer_config,
            checkpoint=checkpoint_config,
        )
        self.model_config, self.engine_config = model_config, engine_config
        self.optimizer_config, self.checkpoint_config = optimizer_config, checkpoint_config
        self.groups = ProcessGroupCollection.create(
            settings.layout_of(engine_config, dist.get_world_size())
        )
        self.mode: str | None = None
        self._is_critic = model_config.model_type == "value_model"
        self._saved: list[Folder] = []

    def initialize(self) -> None:
        model, engine = self.model_config, self.engine_config
        self.groups.rng.seed(engine.seed)
        saved_adapter = model.lora_adapter_path and copy_to_local(model.lora_adapter_path)
        self.module = self._from_pretrained(
            model.local_path,
            wrap_with_ddp=not engine.forward_only,
            ddp_config=settings.ddp_fields(engine, self.optimizer_config),
            lora=saved_adapter or settings.lora_fields(model),
        )
        train_pad_token(self.module)
        if engine.use_dist_checkpointing and engine.dist_checkpointing_path:
            checkpoint.load_checkpoint(
                engine.dist_checkpointing_path, self.module, weights_only=True
            )
        self.optimizer: Any = None
        self.lr_scheduler: Any = None
        if not engine.forward_only:
            optim = self.optimizer_config
            self.optimizer = training.get_optimizer(
                self.module, settings.optimizer_fields(optim, engine.dtype)
            )
            self.lr_scheduler = training.get_scheduler(
                self.optimizer, settings.scheduler_fields(optim)
            )
        self._offload(self.is_param_offload_enabled, self.is_optimizer_offload_enabled)

    @property
    def is_param_offload_enabled(self) -> bool:
        return bool(self.engine_config.param_offload)

    @property
    def is_optimizer_offload_enabled(self) -> bool:
        return bool(self.engine_config.optimizer_offload)

    def get_data_parallel_size(self) -> int:
        return self.groups.dp.size()

    def get_data_parallel_rank(self) -> int:
        return self.groups.dp.rank()

    def get_data_parallel_group(self) -> dist.ProcessGroup:
        return self.groups.dp

    def is_mp_src_rank_with_outputs(self) -> bool:
        return self.groups.tp_cp.rank() == 0 and self.groups.pp.rank() == self.groups.pp.size() - 1

    def train_mode(self, **options: bool) -> contextlib.AbstractContextManager[None]:
        return self._in_mode("train", **options)

    def eval_mode(self, **options: bool) -> contextlib.AbstractContextManager[None]:
        return self._in_mode("eval", **options)

    def disable_adapter(self) -> contextlib.AbstractContextManager[None]:
        return (
            hf.adapter_disabled(self.module) if lora_of(self.module) else contextlib.nullcontext()
        )

    def to(
        self, device: str, model: bool = True, optimizer: bool = True, grad: bool = True
    ) -> None:
        """On a CPU this always offloads. Each call loads what it needs."""
        super().to(device, model, optimizer, grad)
        if device == "cpu":
            self._offload(model, optimizer)
        else:
            self._load(model=model, grad=grad, optimizer=optimizer)

    def optimizer_zero_grad(self) -> None:
        self.optimizer.zero_grad()

    def optimizer_step(self) -> float:
        return training.optimizer_step(self.module, self.optimizer).grad_norm

    def lr_scheduler_step(self) -> float:
        self.lr_scheduler.step(1)
        return float(self.lr_scheduler.get_lr({}))

    def forward_backward_batch(
        self, data: TensorDict, loss_function: Callable[..., Any] | None, forward_only: bool = False
    ) -> Json:
        groups, outputs = self.groups, list[Json]()
        self._load(grad=not forward_only, optimizer=not forward_only)
        mode = self.engine_config.router_replay.mode
        replay = mode if setting(data, "enable_routing_replay") and mode != "disabled" else None
        records = replay == "R2" and forward_only and "routed_experts" not in data
        with Collective.of(groups).checking("read verl's batch"):
            refuse_unhonoured_batch(data)
        parts, order = self._cut(data)
        read = functools.partial(
            microbatch_of, with_labels=not self._is_critic, replay=None if records else replay
        )
        entropy = not self._is_critic and bool(setting(data, "calculate_entropy"))

        def loss_fn(values: Any, microbatch: Any) -> Tensor:
            output = model_output(values, microbatch, "values" if self._is_critic else "log_probs")
            loss, metrics = torch.ones(()), {}  # what verl reports when there is no loss
            if loss_function:
                own = microbatch["verl"].to(groups.device)
                loss, metrics = loss_function(model_output=output, data=own, dp_group=groups.dp)
            outputs.append(
                {"loss": loss.item(), "metrics": metrics, "model_output": detach_tree(output)}
            )
            return loss / groups.dp.size()  # verl's losses expect a mean over replicas

        if forward_only:
            found = training.compute_log_probs(
                self.module, map(read, parts), entropy=entropy, routing=records
            )
            for values, part in zip(found, parts, strict=True):
                loss_fn(
                    values, microbatch_of(part, with_labels=False, replay=None) | {"verl": part}
                )
        else:
            options: Json = {"loss_fn": loss_fn, "entropy": entropy, "reduction": "sum"}
            microbatches = (read(part) | {"verl": part} for part in parts)
            training.forward_backward(self.module, self.optimizer, microbatches, **options)
        return postprocess_batch_func(outputs, order, data) if outputs else {}

    def get_per_tensor_param(
        self, base_sync_done: bool = False, **unused: object
    ) -> tuple[Iterator[tuple[str, Tensor]], Json | None]:
        """An adapter that is not to be merged goes apart from the base, as vLLM takes it."""
        self._load()
        lora = lora_of(self.module)
        if lora is None or self.model_config.lora.get("merge"):
            return self._for_rollout(), None
        from peft import LoraConfig, TaskType

        fields: Json = {**lora.config, "task_type": TaskType.CAUSAL_LM}
        config = LoraConfig(**fields).to_dict()
        if base_sync_done:
            return self._for_rollout(merge_lora=False), config
        with hf.adapter_disabled(self.module):
            return self._for_rollout(), config

    def get_per_tensor_param_shard(self, **unused: object) -> NoReturn:
        raise ConfigError(
            "pgkit's engine cannot honour rollout.checkpoint_engine.backend='delta_sharded'. Give "
            "another backend."
        )

    get_per_tensor_param_delta_shard = get_per_tensor_param_shard

    def save_checkpoint(
        self,
        local_path: str,
        hdfs_path: str | None = None,
        global_step: int = 0,
        max_ckpt_to_keep: int | None = None,
        **unused: object,
    ) -> None:
        """The checkpoint to resume from is written first, so that no later failure loses it."""
        folder, contents = Folder(local_path), set(self.checkpoint_config.save_contents)
        collective, first = Collective.of(self.groups), dist.get_rank() == 0
        places: dict[str, Path] = {}
        if contents & {"model", "optimizer"}:
            only = bool(self.checkpoint_config.save_lora_only and lora_of(self.module))
            state = (self.module, *self._training_state(contents))
            saved = checkpoint.save_checkpoint(
                folder.resumable, global_step, *state, adapter_only=only
            ).path
            names = [_IN_MANIFEST[name] for name in sorted(contents & _IN_MANIFEST.keys())]
            places |= dict.fromkeys(["model", *names], saved)
        if exports := bool(contents & {"model", "hf_model"}):
            with self.eval_mode():
                whole = not lora_of(self.module) or self._has_another_base()
                target = folder.pretrained if whole else folder.adapter
                hf.save_pretrained(self.module, target, progress=False, merge_lora=whole)
        self._saved = [*(earlier for earlier in self._saved if earlier != folder), folder]
        kept = max(max_ckpt_to_keep or 0, 0)
        old = self._saved[:-kept] if kept else []
        del self._saved[: len(old)]
        with collective.checking("finish verl's checkpoint"):
            if first and "model" in contents and self.engine_config.use_dist_checkpointing:
                folder.link(folder.shards, places["model"])
            if first and "optimizer" in contents:
                folder.link(folder.optimizer, places["optimizer"])
            if first and exports:
                self._describe_model(folder, with_config=not whole)
                places |= dict.fromkeys(("model", "hf_config"), folder.pretrained)
            if first and places:
                role = "critic" if self._is_critic else "actor"
                about = {
                    "role": role,
                    "global_step": global_step,
                    "save_contents": sorted(contents),
                }
                folder.write_manifest(about, places)
                for earlier in old:
                    earlier.remove()
        settings.refuse_hdfs("hdfs_path", hdfs_path)

    def load_checkpoint(
        self,
        local_path: str,
        hdfs_path: str | None = None,
        del_local_after_load: bool = True,
        **unused: object,
    ) -> None:
        """It may have been saved under any layout, and by verl's Megatron engine."""
        folder, contents = Folder(local_path), set(self.checkpoint_config.load_contents)
        if not contents:
            return
        settings.refuse_hdfs("hdfs_path", hdfs_path)
        start_anew = f"start a new run with model.path={folder.pretrained}"
        if not contents & {"model", "optimizer"}:
            raise ConfigError(
                f"checkpoint.load_contents={sorted(contents)} has no 'model', which a resume "
                f"needs. Add it, or {start_anew}."
            )
        source = folder.resumable
        if self._is_megatrons(folder, contents, start_anew):
            # That engine keeps the schedule with the optimizer.
            source = folder.root
            contents = {"optimizer", "extra"} if "optimizer" in contents else set()
            if folder.pretrained.exists() and not folder.shards.exists():
                self._load_pretrained(folder.pretrained)
                if not contents:
                    return
        optim = self.optimizer_config
        keeps_saved = optim is not None and optim.get("use_checkpoint_opt_param_scheduler")
        checkpoint.load_checkpoint(
            source,
            self.module,
            *self._training_state(contents),
            weights_only=not {"optimizer", "extra"} & contents,
            hyperparameters="saved" if keeps_saved else "own",
        )

    def _from_pretrained(self, path: str | Path, **options: Any) -> list[Any]:
        model, engine = self.model_config, self.engine_config
        chunks: list[Any] = hf.from_pretrained(
            path,
            groups=self.groups,
            dtype=engine.dtype,
            megatron_config=settings.megatron_fields(engine, model),
            hf_config=config_dict(model.hf_config) | {"classifier_dropout": 0.0},
            head="value" if self._is_critic else None,
            **options,
        )
        return chunks

    def _is_megatrons(self, folder: Folder, contents: set[str], start_anew: str) -> bool:
        """Whether pgkit's engine did not write it. It refuses one that cannot be resumed."""
        with Collective.of(self.groups).checking("find verl's checkpoint"):
            if folder.resumable.exists() or not folder.root.exists():
                return False
            if lora_of(self.module):
                raise ConfigError(
                    f"{folder.root} has no {folder.resumable.name}/, and pgkit's adapters cannot "
                    "resume from Megatron-Bridge's. Resume with the engine that wrote it."
                )
            lacks_optimizer = "optimizer" in contents and not folder.optimizer.exists()
            if lacks_optimizer and folder.pretrained.exists():
                raise ConfigError(
                    f"{folder.root} has no optimizer that pgkit can read, as when another engine "
                    f"wrote it. Leave 'optimizer' out of checkpoint.load_contents, or {start_anew}."
                )
        return True

    def _load_pretrained(self, path: Path) -> None:
        saved = self._from_pretrained(path, wrap_with_ddp=False, progress=False)
        with Resharder(saved, self.module) as moving:
            moving.run()

    def _has_another_base(self) -> bool:
        """Whether a checkpoint has replaced the weights of `model.path`, which an adapter names."""
        view = ModelView.of(self.module, self.groups)
        collective = Collective.of(self.groups)
        (counts,) = collective.maxima("compare the base", lambda: [len(changed_base(view))])
        return any(counts)

    def _describe_model(self, folder: Folder, *, with_config: bool) -> None:
        if processor := self.model_config.get_processor():
            processor.save_pretrained(folder.pretrained)
        if with_config:  # or else the export has written its own
            self.model_config.hf_config.save_pretrained(folder.pretrained)

    def _for_rollout(self, *, merge_lora: bool = True) -> Iterator[tuple[str, Tensor]]:
        """The rollout builds the whole of `model.path`, even if only its text part is trained."""
        named = names_in_source(self.module)
        weights = hf.iter_weights(self.module, merge_lora=merge_lora)
        return ((named(name), tensor) for name, tensor in weights)

    def _training_state(self, contents: set[str]) -> tuple[object, object]:
        optimizer = self.optimizer if "optimizer" in contents else None
        return optimizer, self.lr_scheduler if "extra" in contents else None

    def _cut(self, data: TensorDict) -> tuple[list[TensorDict], object]:
        """Into verl's microbatches, with the totals by which its losses normalise."""
        groups, mask = self.groups, data.get("loss_mask", None)
        counted = 0 if mask is None else (mask.values() if mask.is_nested else mask).sum().item()
        total = torch.tensor(counted, dtype=torch.float64, device=groups.device)
        dist.all_reduce(total, group=groups.dp)
        sizes = {"dp_size": groups.dp.size(), "sp_size": groups.cp.size()}
        tensordict_utils.assign_non_tensor(data, batch_num_tokens=total.item(), **sizes)
        parts, order = prepare_micro_batches(data, dp_group=groups.dp)
        return list(parts), order

    @contextlib.contextmanager
    def _in_mode(
        self, mode: str, disable_auto_offload: bool = False, zero_grad_on_exit: bool = True
    ) -> Iterator[None]:
        trains, before, self.mode = mode == "train", self.mode, mode
        self._load(grad=trains, optimizer=trains)
        failed = True
        try:
            yield
            failed = False
        finally:
            self.mode = before
            if trains and (zero_grad_on_exit or failed):
                self.optimizer_zero_grad()
            if not disable_auto_offload:
                self._offload(
                    self.is_param_offload_enabled, trains and self.is_optimizer_offload_enabled
                )

    def _load(self, *, model: bool = True, grad: bool = False, optimizer: bool = False) -> None:
        if model:
            for flat, _ in self._emptied_buffers():
                vars(flat).pop("cpu_data", None)
            training.load_megatron_param_and_grad(self.module, self.groups.device, load_grad=grad)
        if optimizer and self.optimizer:
            training.load_megatron_optimizer(self.optimizer)

    def _offload(self, model: bool, optimizer: bool) -> None:
        if optimizer and self.optimizer:
            training.offload_megatron_optimizer(self.optimizer)
        if model:
            training.offload_megatron_param_and_grad(self.module, offload_grad=True)
            for flat, host in self._emptied_buffers():
                vars(flat)["cpu_data"] = host  # where verl's asynchronous trainer looks

    def _emptied_buffers(self) -> list[tuple[Tensor, Tensor]]:
        away = (record_of(chunk).offloaded_params for chunk in self.module)
        return [pair for each in away if each for pair in each.emptied]


for _kind in ("language_model", "value_model"):
    EngineRegistry.register(_kind, "pgkit", ["cuda", "cpu"])(Engine)
