"""The host does not wait for the simulated GPU in loops."""

import pytest
import torch

from benchmarks import waits
from pgkit import Layout, ProcessGroupCollection, hf, training
from pgkit.checkpoint import save_checkpoint
from pgkit.models import lora
from pgkit.reshard import Resharder
from pgkit.testing import run_ranks
from tests.hf import tiny
from tests.models import MOE, build, global_batch
from tests.simulated_gpu.records import host_waits

pytestmark = pytest.mark.simulated_gpu


def in_pgkit(found):
    return {place: count for place, count in found.items() if place[0].startswith("pgkit/")}


def waits_of(action, *args, **kwargs):
    with host_waits() as found:
        action(*args, **kwargs)
    return found


def with_extremes(values, _):
    return -values, {"top": training.Maximum(values), "least": training.Minimum(values.sum())}


def compare_steps(cases):
    for case in cases:
        counts = waits.count(case, (1, 2))
        for ours, theirs in counts:
            assert 0 < ours.total() <= theirs.total() + 2, (case.name, ours, theirs)
        assert in_pgkit(counts[0][0]) == in_pgkit(counts[1][0]), case.name


@pytest.mark.parametrize("size", [1, 2])
def test_a_step_waits_at_most_twice_more_than_megatrons_loop(size):
    cases = [case for case in waits.CASES if case.layout.world_size == size]
    run_ranks(compare_steps, size, cases, backend="nccl", timeout=300)


@pytest.mark.ranks(2, backend="nccl", timeout=300)
def test_log_probs_and_the_halves_of_a_step_wait_for_no_microbatch():
    with ProcessGroupCollection.create(Layout(2, cp=2)) as groups:
        model, optimizer = build(groups, **MOE)
        one = {key: value.to(groups.device) for key, value in global_batch(0)[0].items()}
        one["temperature"] = torch.full((2,), 0.5, device=groups.device)
        one["routed_experts"] = training.compute_log_probs(model, [one], routing=True)[
            0
        ].routed_experts

        def run(microbatches):
            training.compute_log_probs(model, microbatches, entropy=True, routing=True)
            training.forward_backward(model, optimizer, microbatches, entropy=True)
            training.forward_backward(model, optimizer, microbatches, loss_fn=with_extremes)
            training.optimizer_step(model, optimizer)

        run([one])  # the first report of a metric gathers its name
        few, many = map(in_pgkit, waits.waits_in(run, [[one], [one] * 2]))
        assert few == many


@pytest.mark.ranks(1, backend="nccl", timeout=300)
def test_merging_lora_waits_for_no_block(tmp_path):
    with ProcessGroupCollection.create(Layout()) as groups:
        hf.save_pretrained(tiny.built("llama", groups), tmp_path, progress=False)
        adapter = {"target_modules": "all-linear", "init_lora_weights": False}
        plain, adapted = (
            hf.from_pretrained(tmp_path, groups=groups, lora=each, progress=False)
            for each in (None, adapter)
        )
        whole = dict(hf.iter_weights(adapted))
        lora._GPU_BLOCK, in_blocks = 100, {}
        expected = waits_of(lambda: dict(hf.iter_weights(plain)))
        assert waits_of(lambda: in_blocks.update(hf.iter_weights(adapted))) == expected
        torch.testing.assert_close(in_blocks, whole)

        training.offload_megatron_param_and_grad(plain)
        with Resharder(adapted, plain) as resharder:
            assert waits_of(resharder.run).total() <= 1
        training.load_megatron_param_and_grad(plain, groups.device)
        torch.testing.assert_close(dict(hf.iter_weights(plain)), whole)


@pytest.mark.ranks(2, backend="nccl", timeout=300)
def test_moving_a_models_state_waits_for_no_parameter(tmp_path):
    def moves(layers):
        with ProcessGroupCollection.create(Layout(2, tp=2)) as groups:
            model, optimizer = build(groups, num_layers=layers)
            target, _ = build(groups, num_layers=layers)
            training.train_step(model, optimizer, global_batch(0)[:1])
            with Resharder(model, target, backend="gloo") as resharder, host_waits() as found:
                training.offload_megatron_optimizer(optimizer)
                training.offload_megatron_param_and_grad(model, offload_grad=True)
                resharder.run()
                training.load_megatron_param_and_grad(model, groups.device, load_grad=True)
                training.load_megatron_optimizer(optimizer)
                save_checkpoint(tmp_path, layers, model, optimizer, async_save=True).wait()
            return found

    few, many = moves(1), moves(2)
    assert not many - few, many - few
