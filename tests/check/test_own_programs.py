"""Programs that do things their own way are compared, or told why they cannot be."""

from functools import partial

import pytest
import torch
import torch.distributed as dist

from pgkit.check.activations import fit
from pgkit.check.first_run import RankPiece
from pgkit.check.records import Report
from tests.check import by_hand
from tests.check.by_hand import loop
from tests.check.warm import check_main


def always_in_pairs():
    """Its TP group has two ranks whatever the world is."""
    dist.init_process_group("nccl")
    torch.manual_seed(0)
    model = by_hand.Pair(dist.new_subgroups(2)[0])
    model(by_hand.rows(0)).sum().backward()
    torch.optim.SGD(model.parameters()).step()


REASONS = {
    "draws other data under another layout: rows differs": (partial(loop, "data by layout"), 2),
    "runs fewer microbatches in step 1": (partial(loop, "microbatches by layout"), 2),
    "The program did not finish its steps": (partial(loop, "fails"), 2),
    "without model parallelism, did not finish": (partial(loop, "fails alone"), 2),
    "ended before its first optimizer step": (partial(loop, "no step"), 2),
    "changes its weights without an optimizer": (partial(loop, "no optimizer"), 2),
    "On one rank there is no parallelism": (partial(loop, tp=1), 1),
    "has none of Megatron's groups": (by_hand.without_megatron, 2),
    "did not lose its model parallelism: TP": (always_in_pairs, 4),
}
pytestmark = pytest.mark.slow


@pytest.mark.parametrize("reason", REASONS)
def test_what_cannot_be_compared_gets_its_reason(reason):
    verdict = check_main(*REASONS[reason])
    assert (verdict.outcome, verdict.status) == ("cannot compare", 2), verdict
    assert reason in str(verdict)


@pytest.mark.parametrize(
    ("main", "layout", "parameters"),
    [
        (loop, "TP 2", 4),
        (by_hand.on_a_grid, "TP 2", 14),
        (by_hand.own_pipeline, "PP 2", 8),
    ],
)
def test_own_groups_and_pipelines_are_equal(main, layout, parameters):
    verdict = check_main(main, 2)
    assert (verdict.outcome, verdict.layout) == ("equal", layout), verdict
    assert verdict.compared["gradients of parameters"] == parameters
    assert "split in another way" not in str(verdict)


def test_a_routers_tie_is_told_from_a_wrong_routing():
    right = torch.tensor([[0.5, 0.2, 0.0]]).repeat(8, 1)
    tied, wrong = right.clone(), right.roll(1, 1)
    tied[3] = torch.tensor([0.5, 0.0, 0.2])
    assert fit(right, [RankPiece(Report(0), tied)]).is_a_tie
    assert not fit(right, [RankPiece(Report(0), wrong)]).is_a_tie
