"""A model with a vision tower, handed to transformers."""

import pytest
import torch
import torch.distributed as dist

from pgkit import Layout, ModuleGroups, hf, training
from pgkit.rollout import WeightReceiver, WeightSender
from tests.hf import tiny_vision

KIND = "qwen3_vl"


def send(store, folder):
    layouts = {"vision": Layout(ranks=[0, 1]), "language": Layout(tp=2, ranks=[1, 2])}
    with ModuleGroups.create(layouts, timeout=120) as groups:
        model = hf.from_pretrained(folder, groups=groups, dtype=torch.float32, progress=False)
        optimizer = training.get_optimizer(model, {"lr": 1e-2})
        batch = training.pack(tiny_vision.samples(KIND, 0), 128, groups=groups)
        with WeightSender(model, store, receivers=1, timeout=120) as sender:
            before = training.train_step(model, optimizer, batch).loss
            sender.send()
        loss = training.train_step(model, optimizer, batch).loss
        assert abs(loss - before) > 1e-2
        return loss


def receive(store, folder):
    model = tiny_vision.reload(folder).float()
    with WeightReceiver(store, model.state_dict(), index=0, count=1, timeout=120) as receiver:
        receiver.receive()
    return tiny_vision.loss(model, 0).item()


@pytest.mark.ranks(4)
@pytest.mark.slow
def test_the_receiver_gets_both_parts_of_the_latest_step(tmp_path):
    if dist.get_rank() == 0:
        tiny_vision.saved(tiny_vision.config_of(KIND), tmp_path / "source")
    dist.barrier()
    store, losses = dist.FileStore(str(tmp_path / "store")), [None] * 4
    end = receive if dist.get_rank() == 3 else send
    dist.all_gather_object(losses, end(store, tmp_path / "source"))
    assert losses == pytest.approx([losses[3]] * 4, abs=1e-4)
