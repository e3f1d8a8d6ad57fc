"""Steps, an offload and a background save on one GPU, each beside its peer: `make bench-gpu`.

`--small` runs the same code in seconds on any machine. Liger's kernels need a GPU, so on a CPU the
peer is plain transformers, and the figures mean nothing.
"""

import argparse
import functools
import math
import tempfile
from pathlib import Path

import torch

from benchmarks import sharing
from benchmarks._steps import (
    batch_of,
    in_pgkit,
    in_transformers,
    median_seconds,
    save_random_model,
    seconds,
    step_of_transformers,
)
from benchmarks.table import Row, print_table
from pgkit import Layout, ProcessGroupCollection, training
from pgkit.checkpoint import save_checkpoint
from pgkit.testing import run_ranks

QWEN3 = {"vocab_size": 151_936, "hidden_size": 2048, "head_dim": 128, "intermediate_size": 6144}
MODELS = {
    "Qwen3-1.7B": QWEN3
    | {"model_type": "qwen3", "num_hidden_layers": 28, "tie_word_embeddings": True}
    | {"num_attention_heads": 16, "num_key_value_heads": 8},
    "3 layers of Qwen3-30B-A3B": QWEN3
    | {"model_type": "qwen3_moe", "num_hidden_layers": 3, "norm_topk_prob": True}
    | {"num_attention_heads": 32, "num_key_value_heads": 4}
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
}
SMALL = {"vocab_size": 256, "hidden_size": 32, "head_dim": 8, "intermediate_size": 32}
SMALL |= {"num_hidden_layers": 1, "num_experts": 8, "moe_intermediate_size": 16}
PACKED = (3, 9, 1, 6, 8, 5)  # the sequences' lengths, in 32nds of a step's tokens
ON_GPU = torch.cuda.is_available()
PEER = "transformers with Liger" if ON_GPU else "transformers"


def batches(vocabulary: int, tokens: int) -> dict[str, dict[str, torch.Tensor]]:
    positions = torch.cat([torch.arange(share * tokens // 32) for share in PACKED])
    packed = batch_of(vocabulary, 1, tokens) | {"position_ids": positions[None]}
    return {"rows": batch_of(vocabulary, 4, tokens // 4), "packed": packed}


def timed_steps(step, batch: dict[str, torch.Tensor], turns: int) -> tuple[float, float, float]:
    """The first loss, a step's seconds, and the GPU's peak gigabytes."""
    loss = step(batch)
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
    (time,) = median_seconds([lambda: step(batch)], turns)
    return loss, time, torch.cuda.max_memory_allocated() * 1e-9 if ON_GPU else math.nan


def own_steps(source: Path, batch: dict[str, torch.Tensor], turns: int):
    with ProcessGroupCollection.create(Layout()) as groups:
        trained = in_pgkit(source, groups, torch.bfloat16)
        return timed_steps(lambda one: training.train_step(*trained, [one]).loss, batch, turns)


def peer_steps(source: Path, batch: dict[str, torch.Tensor], turns: int):
    model = in_transformers(source, torch.bfloat16)
    return timed_steps(step_of_transformers(model), batch, turns)


def copies(source: Path, batch: dict[str, torch.Tensor], turns: int) -> list[Row]:
    with ProcessGroupCollection.create(Layout()) as groups:
        model, optimizer = in_pgkit(source, groups, torch.bfloat16)
        training.train_step(model, optimizer, [batch])
        size = sum(parameter.nbytes for chunk in model for parameter in chunk.parameters())
        on_device = torch.zeros(size, dtype=torch.uint8, device=groups.device)
        on_host = torch.zeros(size, dtype=torch.uint8, pin_memory=ON_GPU)

        def offload_and_load() -> None:
            training.offload_megatron_param_and_grad(model)
            training.load_megatron_param_and_grad(model, groups.device)

        down = functools.partial(on_host.copy_, on_device)
        actions = [offload_and_load, lambda: on_device.copy_(down()), down]
        offload, both_ways, one_way = median_seconds(actions, turns)
        pauses, saves = [], []
        for _ in range(2):  # the first locks the buffers
            save = functools.partial(save_checkpoint, source / "saves", len(saves), model)
            pauses.append(seconds(lambda save=save: saves.append(save(async_save=True))))
            saves[-1].wait()
    return [
        Row("offload the weights, and load them", "s", offload, "pinned copies", both_ways),
        Row("a background save's pause", "s", pauses[-1], "a pinned copy", one_way),
    ]


def on_a_rank(job, *arguments):
    return run_ranks(job, 1, *arguments, backend="nccl" if ON_GPU else "gloo", timeout=900)[0]


def rows_for(name: str, source: Path, small: bool) -> list[Row]:
    fields, tokens, turns = (MODELS[name] | SMALL, 64, 1) if small else (MODELS[name], 8192, 5)
    save_random_model(fields, source)
    rows = []
    for form, batch in batches(fields["vocab_size"], tokens).items():
        ours, theirs = (on_a_rank(job, source, batch, turns) for job in (own_steps, peer_steps))
        assert math.isclose(ours[0], theirs[0], rel_tol=0.01), "the two do different work"
        what = f"{name}, {form}: {tokens / ours[1]:,.0f} tokens a second"
        rows.append(Row(what, "s", ours[1], PEER, theirs[1]))
        rows += [Row("its peak memory", "GB", ours[2], PEER, theirs[2])] * ON_GPU
    return rows + (on_a_rank(copies, source, batch, turns) if name == "Qwen3-1.7B" else [])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true")
    small = parser.parse_args().small
    if not (small or ON_GPU):
        parser.error("there is no GPU. Pass --small to check that the benchmark runs.")
    rows = []
    for name in MODELS:
        with tempfile.TemporaryDirectory() as folder:
            rows += rows_for(name, Path(folder), small)
    scale = sharing.SMALL if small else sharing.FOR_A_GPU
    shared = on_a_rank(sharing.steps, scale, torch.bfloat16, PEER)
    print_table({"gpu": rows, "sharing": shared})


if __name__ == "__main__":
    main()
