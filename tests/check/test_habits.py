"""Programs in the habits of other libraries get the verdict that they deserve."""

import argparse
import os
import sys
from functools import partial

import pytest
import torch
import yaml

from pgkit.testing import run_ranks
from pgkit.upstream.megatron import forcing
from tests.check.habits import own_experts, stages_under_one_name, train
from tests.check.warm import check_main

VERDICTS = {
    ("yaml", "bf16", "attention dropout", "evaluates", "dataclass", "unused", "loose"): (
        "equal",
        "gradients that stayed next to zero, of unused.bias and 1 more",
    ),
    ("no tp", "ddp", "workers"): ("equal", "the program ran with no model parallelism"),
    ("environment", "no sum"): ("differs", "the output of mixer is each TP rank's own part"),
    ("teacher", "no sum in the teacher"): ("differs", "the output of Net.mixer is each TP rank's"),
    ("loose", "loose one is summed"): ("differs", "is 2 times what it should be"),
    ("constant",): ("cannot compare", "The model is no larger without model parallelism"),
    ("constant", "marked"): ("cannot compare", "mixer.up is marked as split, but is no larger"),
    ("marked", "noise"): ("cannot compare", "draws random numbers"),
}


@pytest.mark.slow
@pytest.mark.parametrize("ways", VERDICTS, ids=", ".join)
def test_each_habit_gets_its_verdict(ways):
    verdict, (outcome, words) = check_main(partial(train, *ways), 2), VERDICTS[ways]
    assert verdict.outcome == outcome, verdict
    assert words in str(verdict)


@pytest.mark.slow
def test_stages_that_share_their_names_are_not_taken_for_copies():
    verdict = check_main(stages_under_one_name, 2)
    assert str(verdict).startswith("cannot compare: Several pipeline stages have all of Linear")


@pytest.mark.slow
def test_unmarked_experts_are_placed_by_their_ep_rank():
    verdict = check_main(own_experts, 2)
    assert (verdict.outcome, verdict.layout) == ("equal", "EP 2, DP 2"), verdict


def settings_around_the_reference():
    def read():
        parser = argparse.ArgumentParser()
        parser.add_argument("--tensor-parallel-degree", type=int, default=2)
        return [
            sys.argv,
            [os.environ["TP"], os.getenv("PP_SIZE", "4"), os.getenv("EP"), os.getenv("HTTP", "2")],
            yaml.safe_load("{model: {tp_size: 2, layers: 2}, cp: last}"),
            parser.parse_args([]).tensor_parallel_degree,
            str(torch.bfloat16),
        ]

    sys.argv, os.environ["TP"] = ["+model.tp=2", "steps=2"], "2"
    before = read()
    with forcing.for_the_reference(1, (), masked=False):
        inside = read()
    assert read() == before
    return inside


@pytest.mark.slow
def test_the_reference_reads_sizes_of_one_wherever_they_come_from():
    assert run_ranks(settings_around_the_reference, 1, backend=None)[0] == [
        ["+model.tp=1", "steps=2"],
        ["1", "1", None, "2"],
        {"model": {"tp_size": 1, "layers": 2}, "cp": "last"},
        1,
        "torch.float32",
    ]
