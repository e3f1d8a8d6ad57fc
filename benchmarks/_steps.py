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


def in_pgkit(source: Path | str, groups: ProcessGroupCollection, dtype: torch.dtype):
    model = hf.from_pretrained(source, groups=groups, dtype=dtype, progress=False)
    return model, training.get_optimizer(model, ADAMW)


def step_of_transformers(model: torch.nn.Module) -> Callable[[dict[str, torch.Tensor]], float]:
    """With fused AdamW and clipping, as its Trainer has by default."""
    optimizer = torch.optim.AdamW(model.train().parameters(), fused=True, **ADAMW)

    def step(batch: dict[str, torch.Tensor]) -> float:
        batch = {key: value.to(model.device) for key, value in batch.items()}
        loss = model(**batch, shift_labels=batch["labels"], use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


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
