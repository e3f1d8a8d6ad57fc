"""Drawn trees of samples, and a step on them with and without sharing."""

import contextlib

import torch
import torch.distributed as dist

from pgkit.training import TokenValues, compute_log_probs, train_step
from pgkit.upstream.megatron.wrappers import unwrap

STILL = {"lr": 0.0, "weight_decay": 0.0, "clip_grad": 0.0}
WHOLE_GRADIENTS = {"use_distributed_optimizer": False}
RECOMPUTE = {"recompute_granularity": "full", "recompute_method": "uniform"}
RECOMPUTE |= {"recompute_num_layers": 1}


def rows_of(draw, count=9, vocab=60, longest=7):
    """Each goes on from any point of an earlier one, so some repeat or begin another."""
    rows = []
    for _ in range(count):
        base = draw.choice(rows) if rows and draw.random() < 0.85 else []
        kept = base[: draw.choice([len(base), draw.randint(0, len(base))])]
        more = draw.randint(0 if kept else 3, longest)
        rows.append(kept + [draw.randrange(3, vocab) for _ in range(more)])
    return rows


def samples_of(draw, **sizes):
    """Copies of a token differ in their labels, masks, advantages and temperatures."""
    samples = []
    for row in rows_of(draw, **sizes):
        labels = [draw.choice([each, each, 5, -100]) for each in [*row[1:], 4]]
        mask = [draw.choice([0.0, 0.5, 1.0, 1.0]) for _ in row]
        per_token = {"input_ids": row, "labels": labels, "loss_mask": mask}
        own = {"advantage": draw.gauss(0, 1), "temperature": draw.choice([1.0, 1.0, 0.7])}
        samples.append({key: torch.tensor(value) for key, value in per_token.items()} | own)
    return samples


def size_of(rows):
    """With a shared token counted once."""
    return len({tuple(row[: end + 1]) for row in rows for end in range(len(row))})


def rows_in(microbatch):
    ids = microbatch["input_ids"][0].split(microbatch["cu_seqlens"].diff().tolist())
    return [each.tolist() for each in ids]


def unshared(microbatches):
    return [{k: v for k, v in each.items() if k != "share_prefixes"} for each in microbatches]


def policy_loss(values, microbatch):
    if not isinstance(values, TokenValues):
        return (values - microbatch["advantage"]).square(), {"value": values}
    loss = -values.log_probs * microbatch["advantage"] - 0.1 * values.entropy
    return loss, {"entropy": values.entropy}


def chunks_in(model):
    return model if isinstance(model, list) else model.chunks


@contextlib.contextmanager
def counting_tokens(model):
    """Gives a list of how many slots each pass of this rank's first chunk had."""
    counts, first = [], next(c for c in map(unwrap, chunks_in(model)) if hasattr(c, "decoder"))

    def note(_chunk, _args, kwargs):
        counts.append(kwargs["input_ids"].numel())

    with first.register_forward_pre_hook(note, with_kwargs=True):
        yield counts


def outcome(model, optimizer, microbatches, **options):
    """All that a step gives. The optimizer must be `STILL`, and the buffers are put back."""
    chunks = chunks_in(model)
    buffers = [b for chunk in chunks for b in unwrap(chunk).buffers() if b.is_floating_point()]
    before = [each.clone() for each in buffers]
    scoring = {key: options[key] for key in ("entropy", "output_fn") if key in options}
    values = compute_log_probs(model, microbatches, **scoring)
    with counting_tokens(model) as counts:
        step = train_step(model, optimizer, microbatches, **options)
    found = {
        "values": [[v.log_probs, v.entropy] if isinstance(v, TokenValues) else v for v in values],
        "step": [step.loss, step.grad_norm, step.tokens, step.metrics],
        "buffers": [each.clone() for each in buffers],
        "gradients": {
            f"{number}.{name}": p.main_grad.clone()
            for number, chunk in enumerate(chunks)
            for name, p in chunk.named_parameters()
            if p.requires_grad
        },
    }
    for buffer, value in zip(buffers, before, strict=True):
        buffer.copy_(value)
    assert step.grad_norm > 1e-3
    return found, sum(counts)


def assert_sharing_changes_nothing(
    model, optimizer, microbatches, *, saves=True, tolerance=1e-4, **options
):
    """Gives the shared step's values. With `saves`, fewer tokens must have entered the model."""
    found, fewer = outcome(model, optimizer, microbatches, **options)
    expected, more = outcome(model, optimizer, unshared(microbatches), **options)
    dist.all_reduce(counts := torch.tensor([fewer, more], device=_device_of(model)))
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=0)
    assert counts[0] < counts[1] if saves else counts[0] == counts[1]
    return found["values"]


def _device_of(model):
    return next(chunks_in(model)[0].parameters()).device
