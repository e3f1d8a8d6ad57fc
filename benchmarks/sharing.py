"""A step that computes shared prefixes once, beside steps that compute every copy."""

import functools
import itertools
import math
import random
import tempfile
from collections.abc import Callable

import attrs
import torch
from torch import Tensor

from benchmarks._steps import (
    in_pgkit,
    in_transformers,
    median_seconds,
    save_random_model,
    step_of_transformers,
)
from benchmarks.reshard import peak_bytes
from benchmarks.table import Row, print_table
from pgkit import Layout, ProcessGroupCollection, training
from pgkit.testing import run_ranks

NO_LABEL = -100
LOSS_TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 1e-3}
UNSHARED = "the unshared step"

Batch = dict[str, Tensor]


@attrs.frozen
class Scale:
    """Qwen3-8B on samples of 4,608 tokens, made narrower and shallower.

    The samples shrink with the width, and the vocabulary with both width and depth. So attention
    and the output layer keep their shares of the arithmetic.
    """

    width: int
    layers: int
    head_size: int
    timed_steps: int

    @property
    def length(self) -> int:
        return 4608 * self.width // 4096

    @property
    def vocabulary(self) -> int:
        return 16 * round(151_936 * (self.width / 4096) * (self.layers / 36) / 16)

    @property
    def config(self) -> dict[str, object]:
        heads = self.width // self.head_size
        return {
            "model_type": "qwen3",
            "vocab_size": self.vocabulary,
            "num_hidden_layers": self.layers,
            "hidden_size": self.width,
            "intermediate_size": 3 * self.width,
            "head_dim": self.head_size,
            "num_attention_heads": heads,
            "num_key_value_heads": heads // 4,
        }


FOR_A_CPU = Scale(width=256, layers=6, head_size=64, timed_steps=5)
FOR_A_GPU = Scale(width=2048, layers=12, head_size=128, timed_steps=5)
SMALL = Scale(width=32, layers=1, head_size=8, timed_steps=1)


@attrs.frozen
class Tree:
    """Each turn is a prompt and several answers. A sample is one path through all the turns."""

    prompt: int
    answer: int
    answers: int = 8
    turns: int = 1

    def batch(self, vocabulary: int) -> Batch:
        """A row for each sample, with labels on the answers only."""
        chance = random.Random(0)
        draw = functools.partial(chance.choices, range(vocabulary))
        paths: list[list[int]] = [[]]
        for _ in range(self.turns):
            paths = [
                [*asked, first, *draw(k=self.answer - 1)]
                for asked in [path + draw(k=self.prompt) for path in paths]
                for first in chance.sample(range(vocabulary), self.answers)
            ]
        tokens = torch.tensor(paths)
        is_answer = torch.tensor(([False] * self.prompt + [True] * self.answer) * self.turns)
        labels = tokens.where(is_answer, NO_LABEL).roll(-1, dims=1)
        return {"input_ids": tokens, "labels": labels}


def trees(scale: Scale) -> dict[str, Tree]:
    ninth, half = scale.length // 9, scale.length // 2
    return {
        "prompt to answer 8": Tree(8 * ninth, ninth),
        "prompt to answer 1": Tree(half, half),
        "prompt to answer 1/8": Tree(ninth, 8 * ninth),
        "3 turns of 2 answers": Tree(2 * ninth, ninth, answers=2, turns=3),
    }


def in_rows(batch: Batch) -> Batch:
    """For transformers: no padding and no mask, and logits only where there is a label."""
    (labelled,) = torch.where(batch["labels"][0] != NO_LABEL)
    return batch | {"labels": batch["labels"][:, labelled], "logits_to_keep": labelled}


def under_a_mask(batch: Batch) -> Batch:
    """For transformers: one row that has each shared token once, and a mask of tokens by tokens."""
    numbers: dict[tuple[int, int], int] = {}

    def child(parent: int, token: int) -> int:
        return numbers.setdefault((parent, token), len(numbers))

    rows = batch["input_ids"].tolist()
    paths = torch.tensor([list(itertools.accumulate(row, child, initial=-1))[1:] for row in rows])
    positions = torch.zeros(len(numbers), dtype=torch.long)
    visible = torch.zeros(len(numbers), len(numbers), dtype=torch.bool)
    for path in paths:
        positions[path] = torch.arange(len(path))
        visible[path[:, None], path] = True
    labelled = batch["labels"] != NO_LABEL
    return {
        "input_ids": torch.tensor([[token for _, token in numbers]]),
        "position_ids": positions[None],
        "attention_mask": visible.tril()[None, None],  # a token's number is above its parent's
        "labels": batch["labels"][labelled][None],
        "logits_to_keep": paths[labelled],
    }


def own_steps(trained, batch: Batch, groups: ProcessGroupCollection) -> list[Callable[[], float]]:
    """The shared step and the unshared one. Each packs all the samples into one microbatch."""
    rows = zip(batch["input_ids"], batch["labels"], strict=True)
    samples = [{"input_ids": tokens, "labels": labels} for tokens, labels in rows]
    budget = batch["input_ids"].numel()

    def step(share: bool) -> float:
        (microbatch,) = training.pack(samples, budget, groups=groups, share_prefixes=share)
        return training.train_step(*trained, [microbatch]).loss

    return [functools.partial(step, share) for share in (True, False)]


def seconds_of_equal_steps(
    steps: list[Callable[[], float]], turns: int, dtype: torch.dtype
) -> list[float]:
    losses: list[float] = []
    times = median_seconds([lambda step=step: losses.append(step()) for step in steps], turns)
    agree = (math.isclose(loss, losses[0], rel_tol=LOSS_TOLERANCES[dtype]) for loss in losses)
    assert all(agree), f"they do different work: the losses are {losses}"
    return times


def peak_megabytes(step: Callable[[], float], device: torch.device) -> float:
    """Above the weights, gradients and optimizer state, which an earlier step has made."""
    if device.type == "cpu":
        return peak_bytes(step) * 1e-6
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return (torch.cuda.max_memory_allocated() - before) * 1e-6


def steps(scale: Scale, dtype: torch.dtype, peer_name: str) -> list[Row]:
    with ProcessGroupCollection.create(Layout()) as groups, tempfile.TemporaryDirectory() as source:
        torch.manual_seed(0)
        save_random_model(scale.config, source)
        # At a rate of 0 the optimizers do all their work, and every step's loss can be compared.
        trained = in_pgkit(source, groups, dtype, lr=0.0)
        peer = step_of_transformers(in_transformers(source, dtype), lr=0.0)
        rows = []
        for name, tree in trees(scale).items():
            batch = tree.batch(scale.vocabulary)
            ours, masked = own_steps(trained, batch, groups), under_a_mask(batch)
            tokens, copies = masked["input_ids"].numel(), batch["input_ids"].numel()
            masked["attention_mask"] = masked["attention_mask"].to(groups.device)
            theirs = [functools.partial(peer, form) for form in (in_rows(batch), masked)]
            times = seconds_of_equal_steps(ours + theirs, scale.timed_steps, dtype)
            shared, unshared, of_rows, of_mask = times
            ideal = unshared * tokens / copies
            memory, unshared_memory = (peak_megabytes(step, groups.device) for step in ours)
            rows += [
                Row(name, "tokens", tokens, UNSHARED, copies),
                Row("  its step", "s", shared, UNSHARED, unshared),
                Row("  its step", "s", shared, "that, over the ratio of tokens", ideal),
                Row("  its step", "s", shared, peer_name, of_rows),
                Row("  its step", "s", shared, "that, given a mask of the tree", of_mask),
                Row("  its peak memory", "MB", memory, UNSHARED, unshared_memory),
            ]
        # A difference of a few percent takes more steps to show.
        ours = own_steps(trained, Tree(0, scale.length).batch(scale.vocabulary), groups)
        shared, unshared = seconds_of_equal_steps(ours, 2 * scale.timed_steps, dtype)
    return [*rows, Row("a step with nothing to share", "s", shared, UNSHARED, unshared)]


def rollouts(count: int) -> list[Batch]:
    """Groups of eight answers to a question, all behind one system prompt."""
    chance, generator = random.Random(0), torch.Generator().manual_seed(0)

    def text(shortest: int, longest: int) -> Tensor:
        return torch.randint(151_936, (chance.randint(shortest, longest),), generator=generator)

    system, samples = text(128, 128), []
    for _ in range(count // 8):
        prompt = torch.cat([system, text(32, 256)])
        for _ in range(8):
            tokens = torch.cat([prompt, text(64, 1024)])
            labels = tokens.roll(-1)
            labels[: len(prompt) - 1] = labels[-1] = NO_LABEL
            samples.append({"input_ids": tokens, "labels": labels})
    return samples


def packing(count: int) -> Row:
    pack = functools.partial(training.pack, rollouts(count), 16_384)
    with ProcessGroupCollection.create(Layout()) as groups:
        ways = [functools.partial(pack, groups=groups, share_prefixes=on) for on in (True, False)]
        shared, plain = median_seconds(ways, 3)
    return Row(f"pack {count:,} samples", "s", shared, "without sharing", plain)


def measure() -> list[Row]:
    (rows,) = run_ranks(steps, 1, FOR_A_CPU, torch.float32, "transformers", timeout=900)
    return rows + run_ranks(packing, 1, 100_000, timeout=900)


if __name__ == "__main__":
    print_table({"sharing": measure()})
