"""Cut a replica's batch so that samples which begin alike are in one microbatch."""

import functools
import heapq
import logging
from collections.abc import Callable, Sequence
from typing import Any

from tensordict import TensorDict

from pgkit.collections import ProcessGroupCollection
from pgkit.collections.collective import Collective
from pgkit.errors import ConfigError
from pgkit.integrations.verl import batches
from pgkit.integrations.verl.batches import setting
from pgkit.integrations.verl.settings import read
from pgkit.training.bins import Bins, plan
from pgkit.training.parts.encoder import Media
from pgkit.training.parts.marks import media_marks
from pgkit.training.sharing.obstacles import cannot_share
from pgkit.training.sharing.prefixes import Key, in_tree_order, sample_keys
from pgkit.training.trees import plan_trees
from pgkit.upstream.megatron.wrappers import unwrap

_log = logging.getLogger("pgkit.verl")
_OVER_A_MICROBATCH = ("clip_cov", "kl_cov", "geo_mean")  # they rank or average what is in one


def all_stages_share(chunks: list[Any], groups: ProcessGroupCollection) -> bool:
    """If they do not, a shared token must not count once against the budget."""
    (unable,) = Collective.of(groups).maxima(
        "look for what cannot share", lambda: [cannot_share(list(map(unwrap, chunks)), (), groups)]
    )
    return not any(unable)


def may_cut_anew(data: TensorDict, loss_function: Callable[..., Any] | None) -> bool:
    """Whether the results are the same for other microbatches than verl's."""
    if reason := _why_loss_depends_on_cut(getattr(loss_function, "keywords", {})):
        _warn_once(reason)
    return not reason and setting(data, "force_group_size", 1) == 1


def _why_loss_depends_on_cut(configs: dict[str, Any]) -> str | None:
    """verl gives each of its losses their configs by `functools.partial`."""
    modes = (
        "config.policy_loss.loss_mode",
        "distillation_config.distillation_loss.policy_loss_mode",
    )
    for mode in (read(configs, path) for path in modes):
        if mode in _OVER_A_MICROBATCH:
            return f"loss_mode={mode!r}"
    if read(configs, "config.policy_loss.rollout_correction.rollout_is_batch_normalize"):
        return "rollout_is_batch_normalize=True"
    by_longest = read(configs, "config.loss_agg_mode") == "seq-mean-token-sum-norm"
    if by_longest and read(configs, "config.loss_scale_factor") is None:
        return "loss_agg_mode='seq-mean-token-sum-norm' and no loss_scale_factor"
    return None


@functools.cache
def _warn_once(reason: str) -> None:
    _log.warning(
        "With %s, the loss depends on which samples are in a microbatch. So an update keeps "
        "verl's microbatches, and use_prefix_grouper saves less.",
        reason,
    )


def rows_by_prefix(
    data: TensorDict, replay: str | None, media: Sequence[Media], groups: ProcessGroupCollection
) -> Bins:
    """The samples of each microbatch. All members call it."""
    with Collective.of(groups).checking("cut verl's batch"):
        keys = _keys(data, replay, media)
        if setting(data, "use_dynamic_bsz", True):
            budget = data["max_token_len_per_gpu"] * groups.cp.size()
            rows = _within(budget, keys, groups.layout.pp if groups.layout.vpp else 1)
        else:
            size = data["micro_batch_size_per_gpu"]
            order = in_tree_order(keys)[0]
            rows = [order[start : start + size] for start in range(0, len(order), size)]
    # verl adds up metrics only if all replicas have equally many microbatches.
    (counts,) = Collective.of(groups).maxima("count microbatches", lambda: [len(rows)])
    return _split_into(int(max(counts)), rows, keys)


def _keys(data: TensorDict, replay: str | None, media: Sequence[Media]) -> list[Key]:
    columns = {"input_ids": data["input_ids"].unbind()}
    if replay:
        columns["routed_experts"] = list(batches.routes_by_sample(data, replay))
    marks = media_marks(columns["input_ids"], batches.media_by_sample(data), media)
    return sample_keys(columns, marks)


def _within(budget: int, keys: list[Key], multiple: int) -> Bins:
    lengths = list(map(len, keys))
    if max(lengths) > budget:
        raise ConfigError(
            f"A sample has {max(lengths)} tokens, and verl's token budget for a microbatch is "
            f"{budget}. Raise this role's max_token_len_per_gpu."
        )
    (rows,) = plan_trees(keys, [], budget, 1, multiple) or plan(lengths, budget, 1, multiple)
    return rows


def _split_into(count: int, rows: Bins, keys: list[Key]) -> Bins:
    """The row with most samples is split, where they have least in common."""
    if len(rows) == count:
        return rows
    heap = sorted((-len(row), row) for row in rows)
    while len(heap) < count and len(heap[0][1]) > 1:
        _, row = heapq.heappop(heap)
        order, common = in_tree_order([keys[sample] for sample in row])
        *_, at = min((common[at], abs(2 * at - len(row)), at) for at in range(1, len(row)))
        for half in (order[:at], order[at:]):
            heapq.heappush(heap, (-len(half), [row[place] for place in half]))
    return [row for _, row in heap]
