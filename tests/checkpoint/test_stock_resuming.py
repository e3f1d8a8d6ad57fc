"""An optimizer and a schedule cross to and from checkpoints of Megatron's own functions."""

import argparse
import enum
import shutil
import sys

import pytest
import torch
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import apply_factories
from megatron.core.extensions.transformer_engine import HAVE_TE
from megatron.core.models.gpt import GPTModel
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

from pgkit import Layout, ProcessGroupCollection, replace_mpu
from pgkit.checkpoint import CheckpointError, load_checkpoint, save_checkpoint
from pgkit.checkpoint.stock.schedule import in_samples, in_unit_of
from pgkit.checkpoint.storage.listing import list_checkpoints
from pgkit.checkpoint.storage.pickles import decode_settings, encode
from pgkit.training import get_model, gpt_layer_spec
from tests.checkpoint.helpers import (
    assert_identical,
    full_state,
    on_first_rank,
    scheduler_for,
    step,
)
from tests.checkpoint.stock_runs import (
    BATCH,
    DP_RESHARDABLE,
    FULLY_RESHARDABLE,
    as_grid,
    save_as_the_script,
    save_state,
    stock_load,
    stock_state,
)
from tests.models import BF16, MOE, OVERLAP, VOCAB, build, tiny_config

SLOW, NEWEST = pytest.mark.slow, pytest.mark.newest
PLAIN = {"use_distributed_optimizer": False}
FP16 = {"fp16": True, "params_dtype": torch.float16, "pipeline_dtype": torch.float16}


class Run:
    """A model in training. Its schedule counts `unit` for each step."""

    def __init__(self, groups, unit=1, **options):
        self.groups, self.unit = groups, unit
        self.model, self.optimizer = build(groups, **options)
        lengths = {"lr_warmup_steps": unit, "lr_decay_steps": 8 * unit, "wd_incr_steps": 8 * unit}
        self.scheduler = scheduler_for(self.optimizer, **lengths)
        self.parts = (self.model, self.optimizer, self.scheduler)

    def train(self, *numbers):
        results = []
        for number in numbers:
            results += step(self.model, self.optimizer, self.groups, number)
            self.scheduler.step(self.unit)
        return results

    def state(self):
        return full_state(self.model, self.optimizer, self.groups)


def stock_run(folder, layout, form, **options):
    """The state at the checkpoint, and the losses and norms with which the run went on."""
    with ProcessGroupCollection.create(layout) as groups:
        run = Run(groups, BATCH, **options)
        run.train(0, 1)
        save_as_the_script(folder, *run.parts, groups, form)
        return run.state(), run.train(2, 3)


def assert_close(found, expected, options):
    tolerance = 2e-2 if options.keys() & {"bf16", "fp16"} else 1e-5
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=0)


CROSSINGS = {
    "buckets": (DP_RESHARDABLE, Layout(2), Layout(2, cp=2), {"ddp": OVERLAP, "tied": True, **BF16}),
    "experts": (DP_RESHARDABLE, Layout(2, ep=2), Layout(2, ep=2), MOE),
    "stages": (DP_RESHARDABLE, Layout(2, pp=2, vpp=2), Layout(2, pp=2, vpp=2), {"tied": True}),
    "gathered": (FULLY_RESHARDABLE, Layout(2, ep=2), Layout(2, pp=2), MOE | BF16),
    "plain": (None, Layout(2, tp=2), Layout(2, pp=2), {"ddp": PLAIN, **BF16}),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "name",
    [
        pytest.param("buckets", marks=NEWEST),
        pytest.param("experts", marks=[SLOW, NEWEST]),
        *(pytest.param(name, marks=SLOW) for name in ("stages", "gathered", "plain")),
    ],
)
def test_megatrons_run_goes_on(tmp_path, name):
    form, saved_on, loaded_on, options = CROSSINGS[name]
    state, unbroken = stock_run(tmp_path / "iter_0000002", saved_on, form, **options)
    with ProcessGroupCollection.create(loaded_on) as groups:
        run = Run(groups, seed=8, **options | {"ddp": None})
        with pytest.raises(CheckpointError, match=r"was saved with lr=.*hyperparameters='own'"):
            load_checkpoint(tmp_path, run.model, run.optimizer)  # the rate would stay as it is
        with pytest.raises(CheckpointError, match=r"Megatron's schedule, which a Linear cannot"):
            load_checkpoint(tmp_path, run.model, run.optimizer, torch.nn.Linear(1, 1))
        loaded = load_checkpoint(tmp_path, *run.parts)
        assert (loaded.iteration, loaded.optimizer_restored) == (2, True)
        assert run.scheduler.num_steps == 2
        assert_identical(run.state(), state)
        assert_close(run.train(2, 3), unbroken, options)


WAYS_BACK = {
    "distributed": (Layout(2, pp=2), Layout(2), BF16),
    "experts": (Layout(2, ep=2), Layout(2, tp=2, ep=2, expt_tp=1), MOE),
    "plain": (Layout(2), Layout(2, tp=2), {"ddp": PLAIN, **BF16}),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "name",
    [
        pytest.param("distributed", marks=NEWEST),
        *(pytest.param(name, marks=SLOW) for name in ("experts", "plain")),
    ],
)
def test_megatron_goes_on_from_pgkits_run(tmp_path, name):
    saved_on, loaded_on, options = WAYS_BACK[name]
    with ProcessGroupCollection.create(saved_on) as groups:
        run = Run(groups, **options | {"ddp": None})
        run.train(0, 1)
        folder = save_checkpoint(tmp_path, 2, *run.parts, global_batch_size=BATCH).path
        state, unbroken = run.state(), run.train(2, 3)
    with ProcessGroupCollection.create(loaded_on) as groups:
        run = Run(groups, BATCH, seed=8, **options)
        stock_load(folder, *run.parts, groups)
        assert run.scheduler.num_steps == 2 * BATCH
        assert_identical(run.state(), state)
        assert_close(run.train(2, 3), unbroken, options)
        if name == "distributed":  # under --no-save-optim, the script asks for none of its tensors
            with groups.activate(), pytest.raises(KeyError):
                run.optimizer.load_state_dict(dist_checkpointing.load({}, str(folder))["optimizer"])
    (listed,) = list_checkpoints(str(tmp_path), iteration=None, verify=True)["checkpoints"]
    assert listed["verified"]
    assert not any(".param." in tensor["key"] for tensor in listed["tensors"])


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_the_loss_scale_crosses_both_ways(tmp_path):
    with ProcessGroupCollection.create(Layout(2)) as groups:
        first, second, third = (Run(groups, BATCH, seed=seed, **FP16) for seed in range(3))
        first.train(0, 1, 2)
        scale = first.optimizer.get_loss_scale().div_(8).item()
        assert scale != third.optimizer.get_loss_scale().item()
        save_as_the_script(tmp_path / "stock", *first.parts, groups, DP_RESHARDABLE)
        load_checkpoint(tmp_path / "stock", *second.parts)
        stock_load(save_checkpoint(tmp_path, 3, *second.parts).path, *third.parts, groups)
        assert third.optimizer.get_loss_scale().item() == scale
        assert third.scheduler.num_steps == 3 * BATCH


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_buckets_load_with_other_padding_but_never_into_the_wrong_place(tmp_path):
    state, _ = stock_run(tmp_path / "tp", Layout(2, tp=2), DP_RESHARDABLE, vocab=96)
    with ProcessGroupCollection.create(Layout(2, tp=2)) as groups:
        run = Run(groups, seed=8)
        load_checkpoint(tmp_path / "tp", *run.parts, vocab_size=64)
        for tensors in (each for each in state.values() if isinstance(each, dict)):
            for key in ("embedding.word_embeddings.weight", "output_layer.weight"):
                tensors[key] = tensors[key][:64]
        assert_identical(run.state(), state)

        # Buckets of the right sizes, with the values of other parameters.
        weights, _ = stock_state(run.model, run.optimizer, groups, DP_RESHARDABLE)
        other = Run(groups, seed=9)
        other.train(0)
        _, buckets = stock_state(other.model, other.optimizer, groups, DP_RESHARDABLE)
        save_state(tmp_path / "mixed", weights | buckets, groups, DP_RESHARDABLE)
        with pytest.raises(CheckpointError, match=r"master weights for .* are not its weights"):
            load_checkpoint(tmp_path / "mixed", run.model, run.optimizer)
        assert_identical(run.state(), state)

        save_as_the_script(tmp_path / "zero", *run.parts, groups, "dp_zero_gather_scatter")
        with pytest.raises(CheckpointError, match=r"'dp_zero_gather_scatter'.*--ckpt-convert"):
            load_checkpoint(tmp_path / "zero", *run.parts)
        with pytest.raises(CheckpointError, match=r"linear_fc1.weight in .* has shape"):
            load_checkpoint(tmp_path / "tp", *Run(groups, vocab=96, ffn_hidden_size=16).parts)
    with ProcessGroupCollection.create(Layout(2, pp=2)) as groups:
        run = Run(groups, vocab=96)
        with pytest.raises(CheckpointError, match=r"dp_reshardable.*tensor_model_parallel_size=2"):
            load_checkpoint(tmp_path / "tp", *run.parts)


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_verls_folders(tmp_path):
    actor = tmp_path / "global_step_2" / "actor"
    shards, saved = actor / "model" / "dist_ckpt", actor / "optimizer" / "dist_ckpt"
    with ProcessGroupCollection.create(Layout(2, pp=2)) as groups:
        first = Run(groups, **BF16)
        first.train(0, 1)
        weights, state = stock_state(first.model, first.optimizer, groups, DP_RESHARDABLE)
        save_state(shards, weights, groups, DP_RESHARDABLE)
        state["lr_scheduler"] = first.scheduler.state_dict()
        save_state(saved, state, groups, DP_RESHARDABLE)
        on_first_rank(lambda: (tmp_path / "latest_checkpointed_iteration.txt").write_text("2"))
        expected, run = first.state(), Run(groups, seed=8, **BF16)
        for folder in (tmp_path, actor.parent, actor, shards, saved):
            loaded = load_checkpoint(folder, *run.parts)
            assert (loaded.iteration, loaded.path, run.scheduler.num_steps) == (2, shards, 2)
        assert_identical(run.state(), expected)

        # By default, verl saves the weights only as Hugging Face files.
        on_first_rank(lambda: shutil.move(shards, actor / "model" / "huggingface"))
        run = Run(groups, seed=8, **BF16)
        for arguments in (run.parts, [run.model]):
            with pytest.raises(CheckpointError, match=r"from_pretrained.*model/huggingface"):
                load_checkpoint(tmp_path, *arguments)
        run.model[0].load_state_dict(first.model[0].state_dict())
        load_checkpoint(tmp_path, *run.parts)
        assert_identical(run.state(), expected)
        assert run.train(2, 3) == first.train(2, 3)


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_the_flattened_format_of_older_megatrons(tmp_path):
    with ProcessGroupCollection.create(Layout(2, tp=2)) as groups:
        run = Run(groups, **BF16)
        run.train(0, 1)
        weights, state = stock_state(run.model, run.optimizer, groups, FULLY_RESHARDABLE)
        apply_factories(state)
        form, tensors = "fully_sharded_model_space", state["optimizer"]["param_state"]
        state["optimizer"] |= {
            "param_state": [as_grid(tensor) for tensor in nested_values(tensors)],
            "param_state_sharding_type": form,
        }
        save_state(tmp_path, weights | state, groups, form)
        expected = run.state()
    with ProcessGroupCollection.create(Layout(2)) as groups:
        run = Run(groups, seed=8, **BF16)
        load_checkpoint(tmp_path, run.model, run.optimizer, hyperparameters="saved")
        assert_identical(run.state(), expected)


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available() or HAVE_TE, reason="needs the supplied library")
@pytest.mark.ranks(1)
@pytest.mark.warm("engine")
def test_transformer_engines_order_and_its_other_optimizers(tmp_path):
    def provide(pre_process, post_process, vp_stage=None, pg_collection=None):
        spec = gpt_layer_spec(config, layers="transformer_engine")
        options = {"position_embedding_type": "rope", "pg_collection": pg_collection}
        return GPTModel(config, spec, VOCAB, 64, **options)

    def states_of(name, forms, **settings):
        """Megatron takes one step and saves it in each form, and torch's layers load those."""
        with replace_mpu(), groups.activate():
            groups.rng.seed(7)
            model = get_model(provide, groups=groups)
            settings = OptimizerConfig(
                lr=1e-3, use_distributed_optimizer=True, bf16=True, **settings
            )
            optimizer = get_megatron_optimizer(settings, model, use_gloo_process_groups=False)
            step(model, optimizer, groups, 0)
            for form in forms:
                weights, state = stock_state(model, optimizer, groups, form)
                save_state(tmp_path / name / form, weights | state, groups, form)
        for form in forms:
            run = Run(groups, seed=8, **fields)
            load_checkpoint(tmp_path / name / form, *run.parts[:2], hyperparameters="saved")
            yield run.state()

    both, aware = (FULLY_RESHARDABLE, DP_RESHARDABLE), {"use_precision_aware_optimizer": True}
    with ProcessGroupCollection.create(Layout()) as groups:
        fields = MOE | BF16 | {"num_layers": 1}
        config = tiny_config(groups.layout, moe_grouped_gemm=True, **fields)
        (whole,) = states_of("whole", both[:1])
        for state in states_of("remainders", both, store_param_remainders=True, **aware):
            assert_identical(state, whole)

        # Without a gate, an expert's two weights have one size, so only values show their order.
        fields["gated_linear_unit"] = False
        config = tiny_config(groups.layout, moe_grouped_gemm=True, **fields)
        offload = {"optimizer_cpu_offload": True, "optimizer_offload_fraction": 0.5}
        gathered, in_buckets = states_of("offloaded", both, **aware | offload)
        assert_identical(in_buckets, gathered)
        assert in_buckets["steps"] == [1]


@pytest.mark.newest
def test_classes_of_another_megatron_are_not_looked_up(monkeypatch):
    module = sys.modules["megatron.core.enums"]
    newer = enum.Enum("Newer", "first", module=module.__name__)
    with monkeypatch.context() as patched:
        patched.setattr(module, "Newer", newer, raising=False)
        data = encode(argparse.Namespace(kind=newer.first, global_batch_size=8))
    assert decode_settings(data, "args").global_batch_size == 8
    with pytest.raises(CheckpointError, match=r"shutil.copy, which is not on the allow-list"):
        decode_settings(encode(argparse.Namespace(kind=shutil.copy)), "args")


def test_a_schedule_is_counted_as_the_program_counts_it():
    steps = {"lr_warmup_steps": 2, "lr_decay_steps": 8, "wd_incr_steps": 8, "num_steps": 3}
    samples = in_samples(steps, 16)
    longer = {"lr_decay_steps": 1000, "wd_incr_steps": 1000}
    for own in (steps, samples):
        assert in_unit_of(own, samples, 16) == in_unit_of(own | longer, samples, 16) == own
    assert in_unit_of(steps | dict.fromkeys(longer, 8 * 16), samples, 16) == steps
    cold = steps | {"lr_warmup_steps": 0}
    assert in_unit_of(cold | dict.fromkeys(longer, 20), samples, 16) == steps
    with pytest.raises(CheckpointError, match=r"8 steps, which are 128 samples"):
        in_unit_of(cold | longer, samples, 16)
