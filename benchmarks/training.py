"""A step's time beside transformers', its memory beside the logits', and its operations."""

import math
import re
from pathlib import Path

import torch
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer import TransformerConfig
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks._steps import batch_of, in_pgkit, median_seconds, step_of_transformers
from benchmarks.table import Row, print_table
from pgkit import Layout, ProcessGroupCollection, training
from pgkit.testing import run_ranks

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCABULARY = 151_936


def time_beside_transformers() -> Row:
    from transformers import AutoModelForCausalLM

    peer = step_of_transformers(AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32))
    batch = batch_of(49_152, 4, 256)
    with ProcessGroupCollection.create(Layout()) as groups:
        trained = in_pgkit(SMOL, groups, torch.float32)
        steps = [lambda: training.train_step(*trained, [batch]).loss, lambda: peer(batch)]
        assert math.isclose(steps[0](), steps[1](), rel_tol=1e-4), "the two do different work"
        ours, theirs = median_seconds(steps, 3)
    what = "step of SmolLM2-135M, fp32, 4 x 256 tokens"
    return Row(what, "s", ours, "transformers, fused AdamW", theirs)


def small_model(groups: ProcessGroupCollection, vocabulary: int, **fields: object):
    sizes = {"num_layers": 2, "hidden_size": 128, "num_attention_heads": 4, "ffn_hidden_size": 256}
    plain = {"add_bias_linear": False, "hidden_dropout": 0.0, "attention_dropout": 0.0}
    gated = {"gated_linear_unit": True, "activation_func": torch.nn.functional.silu}
    config = TransformerConfig(**sizes | plain | gated | fields)

    def provide(**stage: object) -> GPTModel:
        spec = training.gpt_layer_spec(config)
        return GPTModel(config, spec, vocabulary, 512, position_embedding_type="rope", **stage)

    groups.rng.seed(1)
    model = training.get_model(provide, groups=groups)
    return model, training.get_optimizer(model, {"lr": 1e-4})


def resident_megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024e-6


def peak_memory(tokens: int) -> Row:
    with ProcessGroupCollection.create(Layout()) as groups:
        trained = small_model(groups, VOCABULARY, hidden_size=64, ffn_hidden_size=64)
        training.train_step(*trained, [batch_of(VOCABULARY, 1, 8)])  # makes the optimizer's state
        Path("/proc/self/clear_refs").write_text("5")
        before = resident_megabytes("VmRSS")
        training.train_step(*trained, [batch_of(VOCABULARY, tokens // 512, 512)], entropy=True)
        peak = resident_megabytes("VmHWM") - before
    what = f"peak memory of a step, {tokens:,} tokens"
    return Row(what, "MB", peak, "its fp32 logits", tokens * VOCABULARY * 4e-6)


class Operations(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.count += 1
        return operation(*args, **kwargs or {})


def operations() -> Row:
    counts = []
    with ProcessGroupCollection.create(Layout()) as groups:
        for experts in (128, 8):
            routing = {"moe_router_topk": 2, "moe_token_dispatcher_type": "alltoall"}
            trained = small_model(groups, 1024, num_moe_experts=experts, **routing)
            batch = [batch_of(1024, 2, 256)]
            training.train_step(*trained, batch)
            with Operations() as seen:
                training.train_step(*trained, batch)
            counts.append(seen.count)
    return Row("operations in a step, 128 experts", "ops", counts[0], "8 experts", counts[1])


def packing() -> Row:
    lengths = torch.randint(16, 512, (100_000,), generator=torch.Generator().manual_seed(0))
    pieces = torch.zeros(int(lengths.sum()), dtype=torch.long).split(lengths.tolist())
    samples = [{"input_ids": piece, "labels": piece} for piece in pieces]
    with ProcessGroupCollection.create(Layout()) as groups:
        (ours,) = median_seconds([lambda: training.pack(samples, 8192, groups=groups)], 3)
    return Row("pack 100,000 samples", "s", ours, "one second", 1.0)


def measure() -> list[Row]:
    memory = [(peak_memory, tokens) for tokens in (2048, 8192)]
    jobs = [(time_beside_transformers,), *memory, (operations,), (packing,)]
    return [run_ranks(job, 1, *arguments, timeout=900)[0] for job, *arguments in jobs]


if __name__ == "__main__":
    print_table({"training": measure()})
