"""What a receiver has after a hand-over, against the exported files and transformers."""

import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

from benchmarks.reshard import peak_bytes
from pgkit import Layout, hf, training
from pgkit.rollout import WeightReceiver, WeightSender
from tests.hf import oracle, tiny
from tests.models import OVERLAP, own_share
from tests.rollout.ends import run_ends, trainer

BUCKET = 8192


def train_and_send(store, layout, folder, options):
    with trainer(store, layout, folder / "source", **options) as (model, groups):
        optimizer, log_probs = training.get_optimizer(model, {"lr": 1e-2}), []
        with WeightSender(model, store, receivers=1) as sender:
            for step, version in enumerate((None, 7, None)):
                training.train_step(model, optimizer, own_share(oracle.batch(step), groups))
                if version:
                    training.offload_megatron_param_and_grad(model, offload_grad=True)
                sender.send(version)
                training.load_megatron_param_and_grad(model, groups.device, load_grad=True)
                log_probs.append(
                    (sender.version, training.compute_log_probs(model, oracle.batch(0)))
                )
    return log_probs


def score_in_transformers(store, index, folder, options):
    model, log_probs = tiny.reload(folder / "source"), []
    with WeightReceiver(store, model.state_dict(), index=0, count=1) as receiver, torch.no_grad():
        assert receiver.version is None
        for _ in range(3):
            log_probs.append((receiver.receive(), oracle.log_probs(model, 0)))
    assert not dist.is_initialized()
    return log_probs


LORA = {"lora": {"target_modules": "all-linear", "r": 3}}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "layout", "options"),
    [
        pytest.param("qwen3", Layout(4, pp=2), {"ddp_config": OVERLAP}, marks=pytest.mark.newest),
        ("qwen3_moe", Layout(tp=2, pp=2, ep=2, expt_tp=1), {}),
        ("gpt_oss", Layout(2, ep=2), {}),
        ("deepseek_v3", Layout(tp=2), LORA),
    ],
    ids=["dense", "experts", "interleaved experts", "merged LoRA"],
)
def test_transformers_in_another_process_gives_the_trainers_log_probs(
    family, layout, options, tmp_path
):
    tiny.reference(family, attention_dropout=0.0).save_pretrained(tmp_path / "source")
    senders, (found,) = run_ends(
        train_and_send, score_in_transformers, layout, 1, tmp_path, options
    )
    assert [version for version, _ in found] == [1, 7, 8]
    torch.testing.assert_close(senders, [found] * len(senders), atol=1e-4, rtol=0)
    assert (found[1][1][0] - found[0][1][0]).abs().max() > 1e-2


def send_twice(store, layout, source, dtype):
    with trainer(store, layout, source) as (model, _):
        listed = [each.name for each in hf.weight_metadata(model)]
        with WeightSender(model, store, receivers=3, bucket_bytes=BUCKET) as sender:
            sender.send()
            # Activating a collection keeps one copy of the random generator's state.
            assert peak_bytes(sender.send) <= 2 * BUCKET + torch.get_rng_state().nbytes
    return sender.sent_bytes, listed


def take_slices(store, index, source, dtype):
    """Receivers 0 and 1 split each tensor at a drawn place, and 2 takes one layer whole."""
    targets, expected, draw = {}, {}, torch.Generator().manual_seed(0)
    for name, whole in sorted(tiny.stored(source).items()):
        axis = int(torch.randint(whole.dim(), (), generator=draw))
        cut = int(torch.randint(whole.size(axis), (), generator=draw))
        if index < 2:
            expected[name] = whole.tensor_split([cut], axis)[index].to(dtype)
            offsets = [cut * index * (at == axis) for at in range(whole.dim())]
            targets[name] = torch.full_like(expected[name], torch.nan), offsets
        elif ".layers.1." in name:
            expected[name] = whole.to(dtype)
            targets[name] = torch.full(whole.shape[::-1], torch.nan, dtype=dtype).t()
    with WeightReceiver(store, targets, index=index, count=3) as receiver:
        receiver.receive()
        assert peak_bytes(receiver.receive) <= 2 * BUCKET
    found = {name: each[0] if index < 2 else each for name, each in targets.items()}
    torch.testing.assert_close(found, expected, atol=0, rtol=0)
    assert receiver.received_bytes == sum(each.nbytes for each in expected.values())
    return receiver.received_bytes


@pytest.mark.parametrize(
    ("family", "layout", "dtype"),
    [
        ("qwen2", Layout(tp=4), torch.bfloat16),
        ("qwen3_next", Layout(4, tp=2, ep=2), torch.float32),
    ],
    ids=["a cast, and fewer KV heads than ranks", "replicas"],
)
def test_any_slices_arrive_exactly_in_two_buckets(family, layout, dtype, tmp_path):
    tiny.reference(family).save_pretrained(tmp_path)
    senders, received = run_ends(send_twice, take_slices, layout, 3, tmp_path, dtype)
    sent = [each for each, _ in senders]
    assert sum(sent) == sum(received)
    assert min(sent) > max(sent) / 2
    assert set(senders[0][1]) == tiny.stored(tmp_path).keys()


def test_a_receiver_needs_no_megatron():
    program = "import sys; sys.modules['megatron'] = None; from pgkit.rollout import WeightReceiver"
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)
