"""What each rank of `pgkit demo` does: train, save, and resume twice."""

import contextlib
import math
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import attrs
import torch
import torch.distributed as dist
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer import TransformerConfig

from pgkit.checkpoint import load_checkpoint, save_checkpoint
from pgkit.collections import ProcessGroupCollection
from pgkit.demo import SEQUENCE_LENGTH
from pgkit.layout import Layout
from pgkit.protocols import Chunk, Optimizer
from pgkit.training import compute_log_probs, get_model, get_optimizer, gpt_layer_spec, train_step
from pgkit.training.config_reading import parallel_sizes

_MICROBATCHES, _ROWS = 2, 8


@attrs.frozen
class _Task:
    """A byte-level MoE GPT, sized so that `layout` divides it, and its text."""

    layout: Layout
    text: torch.Tensor

    @property
    def experts(self) -> int:
        return math.lcm(4, self.layout.ep)

    def build(self, groups: ProcessGroupCollection, seed: int) -> tuple[list[Chunk], Optimizer]:
        sized_for, heads = self.layout, math.lcm(4, self.layout.tp)
        config = TransformerConfig(
            num_layers=max(2, sized_for.pp * (sized_for.vpp or 1)),
            hidden_size=16 * heads,
            num_attention_heads=heads,
            moe_ffn_hidden_size=math.lcm(128, sized_for.expt_tp),
            num_moe_experts=self.experts,
            moe_token_dispatcher_type="alltoall",
            moe_aux_loss_coeff=0.01,
            add_bias_linear=False,
            hidden_dropout=0.1,
            attention_dropout=0.1,
            sequence_parallel=groups.layout.tp > 1,
            pipeline_dtype=torch.float32,
            **parallel_sizes(groups.layout),
        )

        def provide(vp_stage: int | None, **placement: object) -> GPTModel:
            return GPTModel(
                config,
                gpt_layer_spec(config, vp_stage),
                vocab_size=math.lcm(256, sized_for.tp),
                max_sequence_length=SEQUENCE_LENGTH,
                position_embedding_type="rope",
                vp_stage=vp_stage,
                **placement,
            )

        groups.rng.seed(seed)
        model = get_model(provide, groups=groups)
        return model, get_optimizer(model, {"lr": 5e-3})

    def batch(self, step: int, groups: ProcessGroupCollection) -> list[dict[str, torch.Tensor]]:
        windows = self.text.unfold(0, SEQUENCE_LENGTH + 1, 1)
        generator = torch.Generator().manual_seed(step)
        rows = windows[torch.randint(len(windows), (_MICROBATCHES, _ROWS), generator=generator)]
        own = rows[groups.dp.rank() :: groups.dp.size()]
        return [{"input_ids": tokens[:, :-1], "labels": tokens[:, 1:]} for tokens in own]

    def loss_without_dropout(self, model: list[Chunk], groups: ProcessGroupCollection) -> float:
        total = torch.zeros((), dtype=torch.float64, device=groups.device)
        for log_probs in compute_log_probs(model, self.batch(0, groups)):
            total -= log_probs.sum()
        dist.all_reduce(total, group=groups.dp)
        return total.item() / (_MICROBATCHES * _ROWS * SEQUENCE_LENGTH)


def run_job(layout: Layout, text: bytes, steps: int, directory: Path | None) -> int:
    """Returns the exit status."""
    task = _Task(layout, torch.frombuffer(bytearray(text), dtype=torch.uint8))
    saved_at = steps * 2 // 3
    with _world(), _shared(directory) as folder:
        _say(f"Training a Megatron MoE GPT on {len(text):,} bytes of text, with dropout")
        _say(f"  {layout!r}")
        with ProcessGroupCollection.create(layout) as groups:
            model, optimizer = task.build(groups, seed=1234)
            losses = {}
            for step in range(1, steps + 1):
                losses[step] = train_step(model, optimizer, task.batch(step, groups)).loss
                if step in (1, saved_at, steps) or step % 5 == 0:
                    _say(f"  step {step:3}  loss {losses[step]:.4f}")
                if step == saved_at:
                    save_checkpoint(folder, step, model, optimizer)
                    loss_as_saved = task.loss_without_dropout(model, groups)
                    _say("  saved")
        same = _resume(task, folder, saved_at, losses)
        moved = _resume_elsewhere(task, folder, saved_at, loss_as_saved)
    return 0 if same and moved else 1


def _resume(task: _Task, folder: str, saved_at: int, losses: dict[int, float]) -> bool:
    _say("Resuming with new groups, a new model and a new optimizer")
    with ProcessGroupCollection.create(task.layout) as groups:
        model, optimizer = task.build(groups, seed=0)
        start = load_checkpoint(folder, model, optimizer, iteration=saved_at).iteration
        for step in range(start + 1, len(losses) + 1):
            loss = train_step(model, optimizer, task.batch(step, groups)).loss
            if loss != losses[step]:
                _say(f"  FAILED: step {step} has loss {loss!r}, and had {losses[step]!r}")
                return False
    _say(f"  ok: steps {start + 1} to {len(losses)} equal the uninterrupted run, bit for bit")
    return True


def _resume_elsewhere(task: _Task, folder: str, saved_at: int, loss_as_saved: float) -> bool:
    size = task.layout.world_size
    choices = (Layout(size, ep=math.gcd(size, task.experts)), Layout(size))
    layout = next((choice for choice in choices if choice != task.layout), None)
    if layout is None:
        return True
    _say(f"Resuming on another layout\n  {layout!r}")
    with ProcessGroupCollection.create(layout) as groups:
        model, optimizer = task.build(groups, seed=0)
        load_checkpoint(folder, model, optimizer, iteration=saved_at)
        loss = task.loss_without_dropout(model, groups)
        if not math.isclose(loss, loss_as_saved, rel_tol=1e-5):
            _say(f"  FAILED: without dropout the loss is {loss!r}, and was {loss_as_saved!r}")
            return False
        _say(
            f"  ok: without dropout the loss is {loss:.5f}, and was {loss_as_saved:.5f} when saved"
        )
        loss = train_step(model, optimizer, task.batch(saved_at + 1, groups)).loss
        _say(f"  step {saved_at + 1:3}  loss {loss:.4f}")
    return True


@contextlib.contextmanager
def _world() -> Iterator[None]:
    """Join the launcher's ranks, on NCCL if each has a GPU."""
    if dist.is_initialized():
        yield
        return
    on_gpus = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    if on_gpus:
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")))
        # Equal bits need kernels that add in a fixed order.
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True, warn_only=True)
    dist.init_process_group("nccl" if on_gpus else "gloo")
    try:
        yield
    finally:
        dist.destroy_process_group()


@contextlib.contextmanager
def _shared(directory: Path | None) -> Iterator[str]:
    with tempfile.TemporaryDirectory(prefix="pgkit-demo-") as temporary:
        folders = [str(directory or temporary)]
        dist.broadcast_object_list(folders)
        yield folders[0]
        dist.barrier()


def _say(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)
