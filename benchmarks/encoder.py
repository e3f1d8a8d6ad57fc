"""How evenly an encoder's work falls on its ranks, in counted operations."""

import random
from collections.abc import Callable

import torch
from megatron.core.models.gpt import GPTModel
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.table import Row, print_table
from pgkit import Layout, ModuleGroups, training
from pgkit.testing import run_ranks

RANKS, WIDTH, IMAGE = 4, 64, 63
COUNTS = (8, 16, 64)  # of images in a step
CONFIG = {"model_type": "llama", "vocab_size": 64, "hidden_size": WIDTH, "intermediate_size": 64}
CONFIG |= {"num_hidden_layers": 2, "num_attention_heads": 2}


class Tower(torch.nn.Module):
    """One layer with full attention, and a row for every four patches. It counts its work."""

    def __init__(self) -> None:
        super().__init__()
        self.qkv = torch.nn.Linear(WIDTH, 3 * WIDTH)
        self.mlp = torch.nn.Sequential(
            torch.nn.Linear(WIDTH, 4 * WIDTH), torch.nn.GELU(), torch.nn.Linear(4 * WIDTH, WIDTH)
        )
        self.operations = 0

    def forward(self, patches: Tensor) -> Tensor:
        with FlopCounterMode(display=False) as counter:
            query, key, value = self.qkv(patches).chunk(3, -1)
            hidden: Tensor = self.mlp((query @ key.T).softmax(-1) @ value)
        self.operations += counter.get_total_flops()
        return hidden.view(-1, 4, WIDTH).mean(1)


def samples_of(count: int) -> list[dict[str, object]]:
    """One image each, of 4 to 256 patches, evenly on a log scale."""
    chance, samples = random.Random(0), []
    for _ in range(count):
        rows, words = round(64 ** chance.random()), chance.randint(8, 64)
        ids = torch.tensor([IMAGE] * rows + [chance.randrange(IMAGE) for _ in range(words)])
        images = torch.ones(1, 4 * rows, WIDTH)
        samples.append({"input_ids": ids, "labels": ids.roll(-1), "pixel_values": images})
    return samples


def on_a_rank() -> list[tuple[int, int]]:
    """For each step, this rank's operations, and those of a tower on the first stage."""
    layouts = {"vision": Layout(RANKS), "language": Layout(RANKS, pp=2)}
    with ModuleGroups.create(layouts) as groups:
        own, tower, counts = groups["language"], Tower(), []
        assert own is not None
        config = training.convert_config(CONFIG, {"param_dtype": "fp32"}, groups=own)
        spec, sizes = training.gpt_layer_spec(config, groups=own), training.gpt_model_kwargs(CONFIG)
        chunks = training.get_model(
            lambda **stage: GPTModel(config, spec, **sizes, **stage), groups=own
        )
        images = training.Media("pixel_values", IMAGE, lambda x: len(x) // 4, cost=len)
        encoders = {"vision": training.Encoder(tower, images)}
        model = training.MultimodalModel(chunks, encoders, groups=groups)

        def counted(work: Callable[..., object], *arguments: object) -> int:
            before = tower.operations
            work(*arguments)
            return tower.operations - before

        for count in COUNTS:
            batch = training.pack(samples_of(count), 512, groups=groups)
            held = [x[0] for each in batch for x in each["pixel_values"] if own.pp.rank() == 0]
            spread = counted(training.compute_log_probs, model, batch)
            counts.append((spread, sum(counted(tower, patches) for patches in held)))
        return counts


def measure() -> list[Row]:
    rows = []
    for count, by_rank in zip(COUNTS, zip(*run_ranks(on_a_rank, RANKS), strict=True), strict=True):
        ours, peers = zip(*by_rank, strict=True)
        assert sum(ours) == sum(peers)
        mean = sum(ours) / RANKS
        what, peer = f"busiest rank, {count} images", "a tower on the first stage"
        rows.append(Row(what, "x the mean", max(ours) / mean, peer, max(peers) / mean))
    return rows


if __name__ == "__main__":
    print_table({"encoder": measure()})
