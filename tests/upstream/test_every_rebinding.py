"""The short cut for each megatron-core minor: with all fixes on, ranks give one rank's answer."""

import copy

import pytest
import torch
import torch.distributed as dist

from pgkit import Layout, ProcessGroupCollection
from pgkit.testing import run_ranks
from pgkit.upstream.megatron import fixes, padding
from pgkit.upstream.patches import PATCHES, turned_off
from tests.models import OVERLAP, build, train
from tests.training.test_hybrid_model import hybrid
from tests.training.test_parity import MODELS, even, ragged

pytestmark = pytest.mark.patches

CASES = [
    (Layout(pp=2, vpp=2), "dense", {"tied": True, "num_layers": 4}, even),
    (Layout(pp=2, vpp=2), "dense", {"tied": True, "num_layers": 4}, ragged),
    (Layout(cp=2), "gpt2", {}, ragged),
    (Layout(2), "moe with biases", {"ddp": OVERLAP}, ragged),
    (Layout(tp=2, expt_tp=1), "moe", {}, ragged),
    (Layout(tp=2, ep=2, expt_tp=1), "moe with biases", {}, ragged),
    (Layout(tp=2), "moe with expert bias", {}, ragged),
]


def watch_the_fixes():
    """The names of the patched functions that have yet to be called."""
    unused = set()

    def watched(name, value):
        function = getattr(value, "__func__", value)
        if not callable(function):
            return value
        unused.add(name)

        def call(*args, **kwargs):
            unused.discard(name)
            return function(*args, **kwargs)

        return call if function is value else staticmethod(call)

    def watching(build):
        return lambda *args: [
            (owner, {name: watched((owner, name, id(v)), v) for name, v in values.items()})
            for owner, values in build(*args)
        ]

    for each in PATCHES.values():
        if each.build.__module__ in (fixes.__name__, padding.__name__):
            each.build = watching(each.build)
    turned_off("correction").__enter__()  # they have a test file of their own
    return unused


def two_steps(layout, model, options, batches):
    with ProcessGroupCollection.create(layout, timeout=60) as groups:
        with groups.activate():
            assert copy.deepcopy(groups.tp) is groups.tp
        return train(*build(groups, **MODELS[model] | options), groups, range(2), batches)


def all_cases():
    unused = watch_the_fixes()
    alone = Layout(ranks=[dist.get_rank()])
    pairs = [(two_steps(*case), two_steps(alone, *case[1:])) for case in CASES]
    with ProcessGroupCollection.create(alone) as groups:
        hybrid(groups, "M-")
    return pairs, {name for _, name, _ in unused}


def test_every_fix_runs_and_gives_the_single_rank_answer():
    for pairs, unused in run_ranks(all_cases, 2, timeout=400):
        for case, (got, expected) in zip(CASES, pairs, strict=True):
            torch.testing.assert_close(got, expected, rtol=1e-5, atol=0, msg=f"{case}: {got}")
        # test_fixes.py runs these by themselves. train_step exchanges no shapes.
        assert unused <= {"_communicate_shapes", "is_inference_column_parallel_linear"}
