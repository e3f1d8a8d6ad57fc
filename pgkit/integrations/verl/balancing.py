"""Keep a prompt's answers on one replica.

With `use_prefix_grouper`, verl's older trainers do so. Its default one deals samples by length.
"""

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import wrapt

from pgkit.arguments import Json
from pgkit.integrations.verl.hydra import trainer_shares_prefixes


def balance_by_prompt() -> None:
    """The patch `verl_balances_prompts`. Only the trainer's own process imports that module."""
    wrapt.register_post_import_hook(_wrap, "verl.trainer.ppo.v1.trainer_base")


def _wrap(module: Any) -> None:
    stock = module.PPOTrainer._balance_batch

    @functools.wraps(stock)
    def balance(
        trainer: Any, batch: Any, metrics: Json, logging_prefix: str = "global_seqlen", **rest: Any
    ) -> Any:
        arrival = {key: number for number, key in enumerate(batch.keys)}
        batch = stock(trainer, batch, metrics, logging_prefix, **rest)  # this adds any padding
        if not trainer_shares_prefixes(trainer.config):
            return batch
        replicas = max(trainer.actor_rollout_wg._dispatch_info["actor"]) + 1
        shares = _dealt(_by_prompt(batch.keys, arrival), batch.tags, replicas)
        lengths = [tag["seq_len"] for tag in batch.tags]
        figures = module.log_seqlen_unbalance(lengths, shares, logging_prefix)
        metrics.update({name: value for name, value in figures.items() if "/balanced_" in name})
        batch.reorder([sample for share in shares for sample in share])
        return batch

    module.PPOTrainer._balance_batch = balance


def _by_prompt(keys: Sequence[str], arrival: dict[str, int]) -> list[list[int]]:
    """In the order in which the prompts came. Then each sample of padding is a group."""
    groups = defaultdict(list)
    for sample in sorted(range(len(keys)), key=lambda at: arrival.get(keys[at], len(keys))):
        key = keys[sample]  # "{uid}_{session}_{turn}"
        groups[key.rsplit("_", 2)[0] if key in arrival else key].append(sample)
    return list(groups.values())


def _dealt(groups: list[list[int]], tags: Sequence[Json], replicas: int) -> list[list[int]]:
    """Equally many samples for each replica. A group is split only where none has room for it."""

    def tokens(samples: list[int]) -> int:
        shared = min(tags[at]["prompt_len"] for at in samples)
        return int(shared + sum(tags[at]["seq_len"] - shared for at in samples))

    shares: list[list[int]] = [[] for _ in range(replicas)]
    rooms, loads = [len(tags) // replicas] * replicas, [0] * replicas
    for left in sorted(groups, key=lambda group: (len(group), tokens(group)), reverse=True):
        while left:
            fits = [min(room, len(left)) for room in rooms]
            best = min(range(replicas), key=lambda replica: (-fits[replica], loads[replica]))
            taken, left = left[: fits[best]], left[fits[best] :]
            shares[best] += taken
            rooms[best] -= len(taken)
            loads[best] += tokens(taken)
    # Mini-batches are slices of a share, and must not be sorted by length.
    place = {sample: n for n, sample in enumerate(at for group in groups for at in group)}
    return [sorted(share, key=place.__getitem__) for share in shares]
