"""Three steps of AdamW in transformers, on each sequence alone."""

import torch

from tests.hf import tiny

ADAMW = {"lr": 1e-2, "betas": (0.8, 0.95), "eps": 1e-4, "weight_decay": 0.3}
MAX_NORM = 0.1
# Each microbatch's shape, and its sequences as (row, start, stop).
SEQUENCES = [((2, 12), [(0, 0, 12), (1, 0, 12)]), ((1, 25), [(0, 0, 14), (0, 14, 25)])]


def batch(step):
    draw = {"generator": torch.Generator().manual_seed(step)}
    keys = ("input_ids", "labels")
    rows, packed = (
        {key: torch.randint(tiny.VOCAB, s, **draw) for key in keys} for s, _ in SEQUENCES
    )
    return [rows, packed | {"cu_seqlens": torch.tensor([0, 14, 25])}]


def outputs(model, step):
    """For each microbatch, the logits of its tokens."""
    return [
        torch.cat(
            [
                model(each["input_ids"][row, None, a:b], use_cache=False).logits[0]
                for row, a, b in places
            ]
        ).unflatten(0, shape)
        for each, (shape, places) in zip(batch(step), SEQUENCES, strict=True)
    ]


def log_probs(model, step):
    pairs = zip(outputs(model, step), batch(step), strict=True)
    return [
        out.log_softmax(-1).gather(-1, each["labels"][..., None])[..., 0] for out, each in pairs
    ]


def language_loss(model, step):
    return -torch.cat([each.flatten() for each in log_probs(model, step)]).mean()


def three_steps(model, loss_of=language_loss):
    """As transformers' Trainer does, it leaves norms and biases out of the decay."""
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    decays = {p: p.dim() > 1 and not name.endswith("bias") for name, p in trained.items()}
    groups = [{"params": [p for p in decays if decays[p]]}]
    groups += [{"params": [p for p in decays if not decays[p]], "weight_decay": 0.0}]
    optimizer, results = torch.optim.AdamW(groups, **ADAMW), []
    for step in range(3):
        for parameter in decays:
            parameter.grad = torch.zeros_like(parameter)  # an expert with no token still decays
        (loss := loss_of(model, step)).backward()
        results.append((loss.item(), torch.nn.utils.clip_grad_norm_(decays, MAX_NORM).item()))
        optimizer.step()
    return results
