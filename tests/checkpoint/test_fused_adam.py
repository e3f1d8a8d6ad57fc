"""Checkpoints of `FusedAdam`: pgkit's of a bare one, and Megatron's that torch's Adam wrote."""

import copy
import functools

import pytest
import torch
import torch.distributed.checkpoint
from megatron.core.dist_checkpointing.mapping import ShardedObject, ShardedTensor
from megatron.core.dist_checkpointing.strategies.torch import TorchDistLoadShardedStrategy
from megatron.core.extensions.transformer_engine import HAVE_TE
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

from pgkit import ConfigError, Layout, ProcessGroupCollection, replace_mpu
from pgkit.checkpoint import CheckpointError, load_checkpoint, save_checkpoint
from pgkit.emulation.engine.optimizers import FusedAdam
from pgkit.training import get_model, get_optimizer
from pgkit.training.offload import load_megatron_optimizer, offload_megatron_optimizer
from pgkit.upstream.megatron.wrappers import inner_optimizers
from tests.models import global_batch, provider, tiny_config, train
from tests.upstream.test_resuming import loaded

pytestmark = [
    pytest.mark.newest,
    pytest.mark.skipif(torch.cuda.is_available() or HAVE_TE, reason="needs the supplied library"),
]
assert_equal = functools.partial(torch.testing.assert_close, atol=0, rtol=0)
MASTERS = {"master_weights": True}
BF16 = {"bf16": True, "params_dtype": torch.bfloat16}


def pair(seed, steps=0, kind=FusedAdam, **settings):
    torch.manual_seed(seed)
    module = torch.nn.Sequential(torch.nn.Linear(8, 8).bfloat16(), torch.nn.Linear(8, 8))
    made = module, kind(module.parameters(), lr=1e-3, **settings)
    stepped(*made, steps)
    return made


def stepped(module, optimizer, steps=4):
    for _ in range(steps):
        optimizer.zero_grad()
        sum(weight.float().sub(1).square().sum() for weight in module.parameters()).backward()
        optimizer.step()
    weights, states = copy.deepcopy((module.state_dict(), optimizer.state_dict()["state"]))
    for place in (2, 3):  # the copy of an fp32 parameter is never read
        states.get(place, {}).pop("master_param", None)
    return weights, states


@pytest.mark.ranks(1)
def test_a_bare_fused_adam_resumes_exactly(tmp_path):
    with ProcessGroupCollection.create(Layout()) as groups:
        save = functools.partial(save_checkpoint, groups=groups)
        load = functools.partial(load_checkpoint, groups=groups)
        narrow = {"exp_avg_dtype": torch.bfloat16, "exp_avg_sq_dtype": torch.float16}
        halved = ({"master_weight_dtype": torch.float16}, {"store_param_remainders": True})
        for number, settings in enumerate(({}, narrow, *(MASTERS | h for h in halved), MASTERS)):
            for before in (0, 3):
                save(folder := tmp_path / f"{number}-{before}", 1, *pair(0, before, **settings))
                for own_steps in (0, 1):
                    load(folder, *(target := pair(1, own_steps, **settings)))
                    assert_equal(stepped(*target), stepped(*pair(0, before + 4, **settings), 0))

        # Neither a save nor a refused load fixes what the first step starts from.
        dampened = {"kind": torch.optim.SGD, "momentum": 0.9, "dampening": 0.5}
        for number, settings in enumerate((MASTERS, dampened)):
            save(own := tmp_path / f"unstepped{number}", 0, *(target := pair(1, **settings)))
            target[1].param_groups[0]["lr"] = 1.0
            with pytest.raises(CheckpointError, match="lr="):
                load(own, *target)
            target[1].param_groups[0]["lr"] = 1e-3
            target[0].load_state_dict(pair(0)[0].state_dict())
            assert_equal(stepped(*target), stepped(*pair(0, **settings)))

        for weights_only in (True, False):  # the master of a frozen weight follows too
            module, adam = pair(1, 1, **MASTERS)
            module[0].weight.requires_grad_(weights_only)
            load(folder, module, adam, weights_only=weights_only)
            assert_equal(adam.state[module[0].weight]["master_param"], module[0].weight.float())


def model_on(groups, seed, distributed, **fields):
    groups.rng.seed(seed)
    config = tiny_config(groups.layout, num_layers=1, **fields)
    ddp_config = {"use_distributed_optimizer": distributed}
    return get_model(provider(config), groups=groups, ddp_config=ddp_config)


@pytest.mark.ranks(1)
@pytest.mark.warm("engine")
def test_megatrons_own_precision_aware_optimizer_must_be_passed_to_a_load(tmp_path):
    with replace_mpu(), ProcessGroupCollection.create(Layout()) as groups, groups.activate():
        model = model_on(groups, 0, True, **BF16)
        save_checkpoint(tmp_path, 0, model)
        config = OptimizerConfig(
            lr=0.1, use_distributed_optimizer=True, use_precision_aware_optimizer=True, **BF16
        )
        optimizer = get_megatron_optimizer(config, model, use_gloo_process_groups=False)
        save_checkpoint(tmp_path, 1, model, optimizer)
        assert load_checkpoint(tmp_path, model, optimizer).optimizer_restored
        with pytest.raises(ConfigError, match="use_precision_aware"):
            load_checkpoint(tmp_path, model)


@pytest.mark.ranks(1)
@pytest.mark.warm("engine")
def test_an_offloaded_fused_adam_that_has_not_stepped_takes_a_load(tmp_path):
    with replace_mpu(), ProcessGroupCollection.create(Layout()) as groups:
        models = [model_on(groups, seed, True, **BF16) for seed in (0, 1)]
        settings = {"lr": 1e-2, "use_distributed_optimizer": True}
        unbroken, resumed = ((model, get_optimizer(model, settings)) for model in models)
        train(*unbroken, groups, [0])
        save_checkpoint(tmp_path, 1, *unbroken)
        offload_megatron_optimizer(resumed[1])
        load_checkpoint(tmp_path, *resumed)
        load_megatron_optimizer(resumed[1])
        assert train(*resumed, groups, [1, 2]) == train(*unbroken, groups, [1, 2])


def sharded(model, optimizer, form, **options):
    metadata = {"distrib_optim_sharding_type": form}
    weights = model[0].sharded_state_dict()
    return optimizer.sharded_state_dict(weights, metadata=metadata, **options)


def resumes_in_the_block(groups, distributed, form, fields):
    def job(seed):
        model = model_on(groups, seed, distributed, **fields)
        return model, get_optimizer(model, {"lr": 1e-2, "use_distributed_optimizer": distributed})

    def losses(job, *numbers):
        return torch.tensor(train(*job, groups, numbers, lambda n: global_batch(n, ((2, 8),) * 2)))

    with groups.activate():
        losses(unbroken := job(0), 0, 1)
        assert type(inner_optimizers(unbroken[1])[0].optimizer) is torch.optim.AdamW
        saved = unbroken[1].state_dict() if form == "torch" else sharded(*unbroken, form)
    with replace_mpu(), groups.activate():
        model, optimizer = resumed = job(1)
        model[0].load_state_dict(unbroken[0][0].state_dict())
        if form == "torch":
            optimizer.load_state_dict(copy.deepcopy(saved))
        else:
            optimizer.load_state_dict(loaded(sharded(*resumed, form, is_loading=True), saved))
        adam = inner_optimizers(optimizer)[0].optimizer
        assert isinstance(adam, FusedAdam)
        assert {group["step"] for group in adam.param_groups} == {2}
        found = losses(resumed, 2, 3)
    # The two Adams differ in a master's last bit, which can round a bf16 weight the other way.
    torch.testing.assert_close(found, losses(unbroken, 2, 3), atol=0, rtol=1e-4 if fields else 2e-6)


@pytest.mark.ranks(2)
@pytest.mark.slow
def test_megatrons_own_checkpoints_of_torchs_adam_resume_in_the_block():
    with ProcessGroupCollection.create(Layout(2)) as groups:
        for case in (
            (False, "torch", {}),
            (False, "fully_reshardable", BF16),
            (True, "dp_reshardable", {}),
            (True, "fully_reshardable", BF16),
        ):
            resumes_in_the_block(groups, *case)


@pytest.mark.patches
@pytest.mark.ranks(1)
@pytest.mark.warm("engine")
def test_megatrons_load_does_without_only_an_empty_extra_state(tmp_path):
    def wanted(extra_state):
        return {
            "weight": ShardedTensor.from_rank_offsets("weight", torch.zeros(2)),
            "extra": ShardedObject("norm._extra_state", extra_state, (1,), (0,)),
        }

    torch.distributed.checkpoint.save({"weight": torch.ones(2)}, checkpoint_id=tmp_path)
    empty = torch.empty(0, dtype=torch.uint8)
    with replace_mpu():
        found = TorchDistLoadShardedStrategy().load({"model": wanted(empty)}, tmp_path)
        assert_equal(found, {"model": {"weight": torch.ones(2), "extra": empty}})
        with pytest.raises(torch.distributed.checkpoint.CheckpointException, match="Missing key"):
            TorchDistLoadShardedStrategy().load(wanted(torch.ones(1)), tmp_path)


def test_torchs_state_with_unequal_step_counts_is_refused():
    saved = pair(0, 1, torch.optim.AdamW)[1].state_dict()
    saved["state"][0]["step"] += 1
    with pytest.raises(ValueError, match=r"one step count for a group.*\[1, 2\]"):
        pair(0)[1].load_state_dict(saved)
