"""A model gives its own collection's answer, whichever is active."""

import contextlib
import copy

import pytest
import torch

from pgkit import ConfigError, Layout, ProcessGroupCollection
from pgkit.training import compute_log_probs, get_model, get_optimizer, train_step
from tests.models import BF16, DROPOUT, MOE, global_batch, provider, tiny_config

pytestmark = pytest.mark.newest
(BATCH,) = global_batch(0, ((1, 8),))
RECOMPUTED = {"recompute_granularity": "full", "recompute_method": "uniform"}


def model_of(groups, *, ddp=False, **fields):
    groups.rng.seed(1)
    config = tiny_config(groups.layout, num_layers=1, **fields)
    return get_model(provider(config), wrap_with_ddp=ddp, groups=groups)


def losses_and_gradients(chunk, groups, block):
    groups.rng.seed(2)
    chunk.zero_grad()
    tokens, labels = (BATCH[key].to(groups.device) for key in ("input_ids", "labels"))
    with block:
        losses = chunk(tokens, None, None, labels=labels)
        losses.sum().backward()
    return losses, [parameter.grad for parameter in chunk.parameters()]


@pytest.mark.ranks(2)
def test_forward_and_backward_do_not_depend_on_the_active_collection():
    create = ProcessGroupCollection.create
    with create(Layout(tp=2)) as own, create(Layout(2)) as other:
        other.rng.seed(3)
        chunks = [
            *model_of(own, **BF16),
            *model_of(own, **MOE | DROPOUT | RECOMPUTED, recompute_num_layers=1),
        ]
        with own.activate():
            by_hand = provider(tiny_config(own.layout, num_layers=1))(True, True, None, own)
            chunks += [by_hand.to(own.device), copy.deepcopy(chunks[0])]
        for chunk in chunks:
            expected = losses_and_gradients(chunk, own, own.activate())
            assert all(gradient is not None for gradient in expected[1])
            for block in (other.activate(), contextlib.nullcontext()):
                found = losses_and_gradients(chunk, own, block)
                torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.ranks(2)
def test_a_teacher_runs_in_the_loss_of_a_student_and_shares_no_optimizer():
    create = ProcessGroupCollection.create
    with create(Layout(tp=2)) as teachers, create(Layout(2)) as students:
        teacher, student = (model_of(groups, ddp=True) for groups in (teachers, students))
        (expected,) = compute_log_probs(teacher, [BATCH])

        def distil(log_probs, batch):
            with torch.no_grad():
                taught = -teacher[0](batch["input_ids"], None, None, labels=batch["labels"])
            torch.testing.assert_close(taught, expected)
            return -log_probs * taught.exp()

        optimizer = get_optimizer(student, {"lr": 1e-3})
        assert not train_step(student, optimizer, [BATCH], loss_fn=distil).skipped
        with pytest.raises(ConfigError, match="chunks are of two collections"):
            get_optimizer([*student, *teacher], {"lr": 1e-3})
        with pytest.raises(ConfigError, match="chunks differ in precision"):
            get_optimizer([*student, *model_of(students, ddp=True, **BF16)], {"lr": 1e-3})
