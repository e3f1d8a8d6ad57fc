"""One model's training step in pgkit and in transformers, for the benchmarks that compare them."""

import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch

from pgkit import ProcessGroupCollection, hf, training

ADAMW = {"lr": 1e-5, "weight_decay": 0.01}


def batch_of(vocabulary: int, rows: int, length: int) -> dict[str, torch.Tensor]:
    tokens = torch.randint(
        vocabulary, (rows, length + 1), generator=torch.Generator().manual_seed(0)
    )
    return {"input_ids": tokens[:, :-1].contiguous(), "labels": tokens[:, 1:].contiguous()}


def in_pgkit(
    source: Path | str, groups: ProcessGroupCollection, dtype: torch.dtype, **adamw: float
):
    model = hf.from_pretrained(source, groups=groups, dtype=dtype, progress=False)
    return model, training.get_optimizer(model, ADAMW | adamw)


def in_transformers(source: Path | str, dtype: torch.dtype) -> torch.nn.Module:
    """With fp32 weights under autocast, since Megatron too keeps fp32 weights and moments."""
    if on_gpu := torch.cuda.is_available():
        from liger_kernel.transformers import AutoLigerKernelForCausalLM as Loader
    else:
        from transformers import AutoModelForCausalLM as Loader
    device = "cuda" if on_gpu else "cpu"
    model = Loader.from_pretrained(source, dtype=torch.float32).to(device)
    model.forward = torch.autocast(device, dtype, enabled=dtype != torch.float32)(model.forward)
    return model


def step_of_transformers(
    model: torch.nn.Module, **adamw: float
) -> Callable[[dict[str, torch.Tensor]], float]:
    """With fused AdamW and clipping, as its Trainer has by default."""
    optimizer = torch.optim.AdamW(model.train().parameters(), fused=True, **ADAMW | adamw)

    def step(batch: dict[str, torch.Tensor]) -> float:
        batch = {key: value.to(model.device) for key, value in batch.items()}
        loss = model(**batch, shift_labels=batch["labels"], use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def save_random_model(fields: dict[str, object], folder: Path | str) -> None:
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        config = AutoConfig.for_model(**fields)
        AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(folder)
    torch.cuda.empty_cache()


def seconds(action: Callable[[], object]) -> float:
    def now() -> float:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return time.perf_counter()

    start = now()
    action()
    return now() - start


def median_seconds(actions: list[Callable[[], object]], turns: int) -> list[float]:
    """They take turns, so that drift hits all alike. The first turn is not counted."""
    times = [[seconds(action) for action in actions] for _ in range(1 + turns)]
    return [statistics.median(each) for each in zip(*times[1:], strict=True)]
