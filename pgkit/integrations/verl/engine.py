"""The engine that verl's training worker drives."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from tensordict import TensorDict
from torch import Tensor
from verl.utils import tensordict_utils
from verl.workers.engine.base import BaseEngine, EngineRegistry
from verl.workers.engine.utils import detach_tree, postprocess_batch_func, prepare_micro_batches

from pgkit import hf, training
from pgkit.arguments import Json
from pgkit.collections import ProcessGroupCollection
from pgkit.collections.collective import Collective
from pgkit.hf.pretrained import names_in_source
from pgkit.integrations.verl import batches, refusals, settings, sharing
from pgkit.integrations.verl.adapters import RolloutAdapter
from pgkit.integrations.verl.batches import microbatch_of, model_output, setting
from pgkit.integrations.verl.building import Builder, language_of
from pgkit.integrations.verl.folder import Folder
from pgkit.integrations.verl.hydra import shares_prefixes, uses_vllm
from pgkit.integrations.verl.metrics import extremes_in, with_results
from pgkit.integrations.verl.resuming import resume, start_from
from pgkit.integrations.verl.saving import Saver
from pgkit.models.lora import lora_of
from pgkit.models.record import record_of
from pgkit.training.offload import offload_between_steps


class Engine(BaseEngine):  # type: ignore[misc]
    """verl's actor, reference or critic. Each has a collection, and so a layout, of its own.

    Attributes:
        module: This rank's chunks, and then its vision tower, as verl's helpers expect them.
    """

    _whole: training.MultimodalModel | None = None
    _sends_pefts_form = False

    def __init__(
        self, model_config: Any, engine_config: Any, optimizer_config: Any, checkpoint_config: Any
    ) -> None:
        refusals.refuse_unhonoured(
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
        self.is_critic = model_config.model_type == "value_model"
        self._sends_pefts_form = not uses_vllm(engine_config)
        self._shares = shares_prefixes(engine_config)
        self.builder = Builder(model_config, engine_config, optimizer_config, self.groups)
        self.saver = Saver(self)

    @property
    def model(self) -> Any:
        """What pgkit's calls take."""
        return self._whole or self.module

    def initialize(self) -> None:
        engine = self.engine_config
        self.groups.rng.seed(engine.seed)
        built = self.builder.build()
        self._whole = built if isinstance(built, training.MultimodalModel) else None
        self.module: list[Any] = self._whole.chunks if self._whole else built
        if self._shares:
            self._shares = sharing.all_stages_share(language_of(self.model), self.groups)
        if engine.use_dist_checkpointing and engine.dist_checkpointing_path:
            start_from(self, Path(engine.dist_checkpointing_path).expanduser())
        self.optimizer: Any = None
        self.lr_scheduler: Any = None
        if not engine.forward_only:
            self.saver.untrack_unfinished()
            optim = self.optimizer_config
            self.optimizer = training.get_optimizer(
                self.model, settings.optimizer_fields(optim, engine.dtype)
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
        return hf.adapter_disabled(self.model) if lora_of(self.module) else contextlib.nullcontext()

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
        return training.optimizer_step(self.model, self.optimizer).grad_norm

    def lr_scheduler_step(self) -> float:
        self.lr_scheduler.step(1)
        self.saver.tidy()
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
            batches.refuse_unhonoured_batch(data, self.builder.why_no_tower())
        replay = None if records else replay
        parts, order = self._cut(data, loss_function, replay)
        entropy = not self.is_critic and bool(setting(data, "calculate_entropy"))

        def read(part: TensorDict) -> Json:
            own = microbatch_of(
                part, with_labels=not self.is_critic, replay=replay, shares=self._shares
            )
            if self.model_config.mtp.enable_train and self.model_config.mtp.enable:
                own |= {} if forward_only else {"loss_mask": batches.counted_labels(part)}
            if self._whole:
                own |= batches.media_of(part) | batches.text_of(part)
            return own | {"verl": part}

        def loss_fn(values: Any, microbatch: Any) -> tuple[Tensor, Json]:
            output = model_output(values, microbatch, "values" if self.is_critic else "log_probs")
            loss, metrics = torch.ones(()), {}  # what verl reports when there is no loss
            if loss_function:
                own = microbatch["verl"].to(groups.device)
                loss, metrics = loss_function(model_output=output, data=own, dp_group=groups.dp)
            outputs.append(
                {"loss": loss.detach(), "metrics": metrics, "model_output": detach_tree(output)}
            )
            extremes = extremes_in(metrics)
            if extremes and not batches.counted_tokens(microbatch["verl"], absent=1):
                extremes = {}
            return loss / groups.dp.size(), extremes  # verl's losses expect a mean over replicas

        results: dict[str, float] = {}
        if forward_only:
            found = training.compute_log_probs(
                self.model, map(read, parts), entropy=entropy, routing=records
            )
            for values, part in zip(found, parts, strict=True):
                loss_fn(
                    values, microbatch_of(part, with_labels=False, replay=None) | {"verl": part}
                )
        else:
            options: Json = {"loss_fn": loss_fn, "entropy": entropy, "reduction": "sum"}
            done = training.forward_backward(
                self.model, self.optimizer, map(read, parts), **options
            )
            results = done.metrics
        for each in outputs:
            each |= {"loss": each["loss"].item(), "metrics": with_results(each["metrics"], results)}
        if outputs and "mtp_loss" in results and self.model_config.mtp.enable_train:
            outputs[0]["metrics"]["mtp_losses/mtp_loss"] = results["mtp_loss"]
        # verl restores the samples' order only under this setting.
        cut = tensordict_utils.assign_non_tensor(data.copy(), use_dynamic_bsz=order is not None)
        return postprocess_batch_func(outputs, order, cut) if outputs else {}

    def get_per_tensor_param(
        self, base_sync_done: bool = False, **unused: object
    ) -> tuple[Iterator[tuple[str, Tensor]], Json | None]:
        """An adapter that is not to be merged goes apart from the base."""
        self._load()
        lora = lora_of(self.module)
        if lora is None or self.model_config.lora.get("merge"):
            return self._for_rollout(), None
        from peft import LoraConfig, TaskType

        for_vllm = None if self._sends_pefts_form else RolloutAdapter(self.model)
        fields: Json = {**(for_vllm or lora).config, "task_type": TaskType.CAUSAL_LM}
        config = LoraConfig(**fields).to_dict()
        if base_sync_done:
            return for_vllm.weights() if for_vllm else self._for_rollout(merge_lora=False), config
        with hf.adapter_disabled(self.model):
            return self._for_rollout(), config

    def get_per_tensor_param_shard(self, **unused: object) -> NoReturn:
        refusals.refuse_delta_sharded()

    get_per_tensor_param_delta_shard = get_per_tensor_param_shard

    def save_checkpoint(
        self,
        local_path: str,
        hdfs_path: str | None = None,
        global_step: int = 0,
        max_ckpt_to_keep: int | None = None,
        **unused: object,
    ) -> None:
        self.saver.save(Folder(local_path), global_step, max_ckpt_to_keep)
        refusals.refuse_hdfs("hdfs_path", hdfs_path)

    def load_checkpoint(
        self,
        local_path: str,
        hdfs_path: str | None = None,
        del_local_after_load: bool = True,
        **unused: object,
    ) -> None:
        """It may have been saved under any layout, and by verl's Megatron engine."""
        self.saver.wait()
        if contents := set(self.checkpoint_config.load_contents):
            refusals.refuse_hdfs("hdfs_path", hdfs_path)
            resume(self, Folder(local_path), contents)

    def _for_rollout(self, *, merge_lora: bool = True) -> Iterator[tuple[str, Tensor]]:
        """The rollout builds the whole of `model.path`, even if only its text part is trained."""
        named = str if self._whole and merge_lora else names_in_source(language_of(self.model))
        weights = hf.iter_weights(self.model, merge_lora=merge_lora)
        return ((named(name), tensor) for name, tensor in weights)

    def training_state(self, contents: set[str]) -> tuple[Any, Any]:
        optimizer = self.optimizer if "optimizer" in contents else None
        return optimizer, self.lr_scheduler if "extra" in contents else None

    def _cut(
        self, data: TensorDict, loss_function: Callable[..., Any] | None, replay: str | None
    ) -> tuple[list[TensorDict], object]:
        """Into microbatches, with the totals by which verl's losses normalise."""
        groups, counted = self.groups, batches.counted_tokens(data, absent=0)
        total = torch.tensor(counted, dtype=torch.float64, device=groups.device)
        dist.all_reduce(total, group=groups.dp)
        sizes = {"dp_size": groups.dp.size(), "sp_size": groups.cp.size()}
        tensordict_utils.assign_non_tensor(data, batch_num_tokens=total.item(), **sizes)
        if self._shares and sharing.may_cut_anew(data, loss_function):
            media = self._whole.media if self._whole else []
            rows = sharing.rows_by_prefix(data, replay, media, groups)
            return [tensordict_utils.index_select_tensor_dict(data, row) for row in rows], rows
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
            training.load_megatron_param_and_grad(self.model, self.groups.device, load_grad=grad)
        if optimizer and self.optimizer:
            training.load_megatron_optimizer(self.optimizer)

    def _offload(self, model: bool, optimizer: bool) -> None:
        if optimizer and self.optimizer:
            training.offload_megatron_optimizer(self.optimizer)
        if model:
            offload_between_steps(self.model)
            for flat, host in self._emptied_buffers():
                vars(flat)["cpu_data"] = host  # where verl's asynchronous trainer looks

    def _emptied_buffers(self) -> list[tuple[Tensor, Tensor]]:
        away = (record_of(chunk).offloaded_params for chunk in self.module)
        return [pair for each in away if each for pair in each.emptied]


for _kind in ("language_model", "value_model"):
    EngineRegistry.register(_kind, "pgkit", ["cuda", "cpu"])(Engine)
