"""A model under torch's FSDP2 trades checkpoints with an unwrapped one on a single rank."""

import pytest
import torch
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from pgkit import Layout, PgkitError, ProcessGroupCollection
from pgkit.checkpoint import load_checkpoint, save_checkpoint
from pgkit.tensors.view import ModelView
from pgkit.training import get_model
from tests.checkpoint.helpers import assert_identical
from tests.models import global_batch, provider, tiny_config
from tests.training.test_optimizer import alone

pytestmark = pytest.mark.newest
create = ProcessGroupCollection.create


def layers(seed):
    """No layout divides the 5 rows, and the one row leaves some ranks with nothing."""
    torch.manual_seed(seed)
    linear = torch.nn.Linear
    return torch.nn.Sequential(linear(3, 8), torch.nn.Tanh(), linear(8, 5), linear(5, 1))


def adam(model, lr=0.01):
    groups = [{"params": [each], "eps": 1e-3 * n} for n, each in enumerate(model.parameters(), 1)]
    return torch.optim.AdamW(groups, lr=lr)


def step(model, optimizer, loss=lambda model: model(torch.eye(3)).square().mean()):
    optimizer.zero_grad()
    (value := loss(model)).backward()
    optimizer.step()
    return value.item()


def whole_state(model, optimizer):
    model.state_dict()  # FSDP2 puts its shards back
    names = ("exp_avg", "exp_avg_sq", "step")
    tensors = [[each, *map(optimizer.state[each].get, names)] for each in model.parameters()]
    return [[t.full_tensor() if isinstance(t, DTensor) else t for t in row] for row in tensors]


def over_all(model, mesh):
    return fully_shard(model, mesh=mesh["dp"])


def hybrid(model, mesh):
    return fully_shard(model, mesh=mesh["dp", "tp"])


def with_torchs_tp(model, mesh):
    parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    return fully_shard(model, mesh=mesh["dp"])


@pytest.mark.ranks(4)
def test_weights_and_moments_cross_between_any_wrapping_and_none(tmp_path):
    with create(Layout(4)) as flat, create(Layout(4, tp=2)) as grid, alone() as single:
        own = tmp_path / f"rank{flat.dp.rank()}"
        plain = layers(0)
        unbroken = adam(plain)
        step(plain, unbroken)
        shared = tmp_path / "shared"
        save_checkpoint(shared, 0, plain, unbroken, groups=flat)
        for number, (wrap, groups) in enumerate(
            ((over_all, flat), (hybrid, grid), (with_torchs_tp, grid), (over_all, grid)), 1
        ):
            model = wrap(layers(number), groups.to_device_mesh())
            optimizer = adam(model)
            with torch.no_grad():
                model(torch.eye(3))  # which leaves the parameters gathered
            load_checkpoint(shared, model, optimizer, groups=groups)
            assert step(model, optimizer) == pytest.approx(step(plain, unbroken), rel=1e-5)
            expected = whole_state(model, optimizer)
            torch.testing.assert_close(expected, whole_state(plain, unbroken))
            background = number % 2 == 0
            save_checkpoint(
                shared, number, model, optimizer, groups=groups, async_save=background
            ).wait()
            load_checkpoint(shared, plain, unbroken, groups=single)
            assert_identical(whole_state(plain, unbroken), expected)

        with pytest.raises(PgkitError, match="Pass the FSDP2 model, not its state dict"):
            save_checkpoint(own, 1, model.state_dict(), groups=single)
        with pytest.raises(PgkitError, match="FSDP2"):
            ModelView.of(model, grid).shards()


@pytest.mark.slow
@pytest.mark.ranks(4)
def test_megatrons_layers_keep_their_own_tensor_parallelism(tmp_path):
    def gpt(groups, seed):
        groups.rng.seed(seed)
        config = tiny_config(groups.layout, sequence_parallel=False, ffn_hidden_size=46)
        (model,) = get_model(provider(config, tied=True), wrap_with_ddp=False, groups=groups)
        if groups.dp.size() > 1:
            fully_shard(model, mesh=groups.to_device_mesh()["dp"])
        return model, torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-4)

    def losses(groups, model, optimizer, steps):
        (batch,) = global_batch(0, [(2, 8)])
        inputs = batch | {"position_ids": None, "attention_mask": None}
        with groups.activate():
            return [step(model, optimizer, lambda m: m(**inputs).mean()) for _ in range(steps)]

    with create(Layout(4)) as flat, create(Layout(4, tp=2)) as grid, alone() as single:
        expected = losses(single, *gpt(single, 0), 6)
        found = []
        for number, groups in enumerate((grid, flat, single)):
            run = gpt(groups, number)
            if number:
                load_checkpoint(tmp_path, *run, groups=groups)
            found += losses(groups, *run, 2)
            if groups is not single:
                save_checkpoint(tmp_path, number, *run, groups=groups)
        assert found == pytest.approx(expected, rel=1e-5)
