"""Mistakes and lost processes are named on both sides."""

import copy
import itertools
import os

import pytest
import torch
import torch.distributed as dist
from megatron.core.models.gpt import GPTModel

from pgkit import ConfigError, GroupError, Layout, training
from pgkit.rollout import WeightReceiver, WeightSender
from pgkit.tensors.transfer.executor import Executor
from pgkit.testing import run_ranks
from tests.hf import tiny
from tests.rollout.ends import run_ends, trainer

NORM, SECONDS = "model.norm.weight", 6
MISTAKES = {
    "Did you mean 'model.norm.weight'": ({"model.norm.wieght": torch.ones(32)}, {}),
    r"is \[32\], and its target is \[16\]\.": ({NORM: torch.ones(16)}, {}),
    r"its target is \[16\] at \[17\]": ({NORM: (torch.ones(16), [17])}, {}),
    "cannot hold weights": ({NORM: torch.ones(32, dtype=torch.int32)}, {}),
    "share memory": (
        dict.fromkeys([NORM, "model.layers.0.input_layernorm.weight"], torch.ones(32)),
        {},
    ),
    "targets is a list": ([NORM], {}),
    "receiver 1 counts 3": ({}, {"count": 3}),
    "backend='mpi'": ({}, {"backend": "mpi"}),
    "bucket_bytes": ({}, {"bucket_bytes": 0}),
}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    tiny.reference("llama").save_pretrained(folder := tmp_path_factory.mktemp("llama"))
    return folder


def send_to_the_mistaken(store, layout, source):
    with trainer(store, layout, source) as (model, _):
        for message in MISTAKES:
            with pytest.raises(ConfigError, match=message):
                WeightSender(model, store, receivers=2)
        with WeightSender(model, store, receivers=2) as sender:
            with pytest.raises(ConfigError, match="version"):
                sender.send(-1 if dist.get_rank() else 1)
            assert sender.send() == 1


def receive_mistakenly(store, index, source):
    good = {NORM: torch.zeros(32)}
    for message, (targets, options) in MISTAKES.items():
        options = {"count": 2} | (options if index else {})
        with pytest.raises(ConfigError, match=message):
            WeightReceiver(store, targets if index else good, index=index, **options)
    with WeightReceiver(store, good, index=index, count=2) as receiver:
        with pytest.raises(ConfigError, match="Sender 1 failed"):
            receiver.receive()
        assert not good[NORM].any()
        assert receiver.receive() == 1
        with pytest.raises(GroupError, match="has closed"):
            receiver.receive()
        assert receiver.version == 1
    return good[NORM]


def test_a_mistake_is_an_error_on_both_sides_and_the_store_serves_again(source):
    _, found = run_ends(send_to_the_mistaken, receive_mistakenly, Layout(pp=2), 2, source)
    torch.testing.assert_close(found, [tiny.stored(source)[NORM]] * 2, atol=0, rtol=0)


def lose(rank, in_flight):
    """Call it between two hand-overs."""
    if int(os.environ["RANK"]) == rank:
        if not in_flight:
            os._exit(0)
        Executor._fill_locally = lambda *args: os._exit(0)  # once its first rounds are posted


def send_until_a_loss(store, layout, source, rank, in_flight):
    with trainer(store, layout, source) as (model, _):
        store.set("loaded", "")
        with WeightSender(model, store, receivers=1, bucket_bytes=2048, timeout=SECONDS) as sender:
            sender.send()
            lose(rank, in_flight)
            with pytest.raises(GroupError) as raised:
                sender.send()
    return str(raised.value), sender.version


def receive_until_a_loss(store, index, source, rank, in_flight):
    store.wait(["loaded"])
    with WeightReceiver(store, tiny.stored(source), index=0, count=1, timeout=SECONDS) as receiver:
        receiver.receive()
        lose(rank, in_flight)
        with pytest.raises(GroupError) as raised:
            receiver.receive()
    return str(raised.value), receiver.version


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rank", "name", "in_flight", "versions"),
    [
        (1, "Sender 1", False, [1, 1]),
        (1, "Sender 1", True, [1, None]),
        (2, "Receiver 0", True, [1, 1]),
    ],
)
def test_a_lost_process_is_named(rank, name, in_flight, versions, source):
    ends = (send_until_a_loss, receive_until_a_loss, Layout(tp=2), 1)
    senders, receivers = run_ends(*ends, source, rank, in_flight, expendable=[rank])
    survivors = list(filter(None, senders + receivers))
    assert all(f"{name} died or timed out" in message for message, _ in survivors), survivors
    assert [version for _, version in survivors] == versions


def lose_the_stores_host(source):
    shared = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    if os.environ["RANK"] == "0":
        store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        shared.set("port", str(store.port))
        with trainer(shared, Layout(), source) as (model, _):
            WeightSender(model, store, receivers=1).send()
            shared.wait(["received"])
            os._exit(0)
    store = dist.TCPStore("127.0.0.1", int(shared.get("port")))
    with WeightReceiver(store, {NORM: torch.zeros(32)}, index=0, count=1) as receiver:
        receiver.receive()
        shared.set("received", "")
        with pytest.raises(GroupError, match="hosts the store was lost"):
            receiver.receive()
        return receiver.version


def test_the_loss_of_the_stores_host_is_named(source):
    assert run_ranks(lose_the_stores_host, 2, source, backend=None, expendable=[0])[1] == 1


def test_a_receiver_with_no_sender_gives_up():
    with pytest.raises(GroupError, match="Sender 0 did not answer receiver 0"):
        WeightReceiver(dist.HashStore(), {}, index=0, count=1, timeout=0.1)


def replace_the_norm(engine, targets):
    engine.model.norm = torch.nn.RMSNorm(32)


def there_and_back(engine, targets):
    engine.double().float()


def assign_a_parameter(engine, targets):
    engine.load_state_dict({NORM: torch.ones(32)}, assign=True)


def rebuild(engine, targets):
    return copy.deepcopy(engine)


MOVES = (
    lambda engine, targets: engine.bfloat16(),
    there_and_back,
    replace_the_norm,
    assign_a_parameter,
    rebuild,
    lambda engine, targets: targets.update({NORM: torch.ones(32)}),
)


def small_engine():
    engine = torch.nn.Module()
    engine.model = torch.nn.Module()
    engine.model.norm = torch.nn.RMSNorm(32)
    return engine


def send_to_the_moved(store, layout, source):
    with trainer(store, layout, source) as (model, _):
        for _ in range(2 * len(MOVES)):
            with WeightSender(model, store, receivers=1) as sender:
                sender.send()
                with pytest.raises(ConfigError, match=f"{NORM} has moved"):
                    sender.send()
        with pytest.raises(ConfigError, match=f"{NORM} has moved"):
            WeightSender(model, store, receivers=1)
        for _ in range(2):
            with WeightSender(model, store, receivers=1) as sender:
                sender.send()


def receive_after_a_move(store, index, source):
    expected = tiny.stored(source)[NORM]
    for move, keep_vars in itertools.product(MOVES, (False, True)):
        engine = small_engine()
        targets = engine.state_dict(keep_vars=keep_vars)
        with WeightReceiver(store, targets, index=0, count=1) as receiver:
            receiver.receive()
            assert engine.model.norm.weight.equal(expected)
            engine = move(engine, targets) or engine
            with pytest.raises(ConfigError, match=f"{NORM} has moved"):
                receiver.receive()
            assert receiver.version == 1

    engine = small_engine()
    targets = engine.state_dict()
    engine.bfloat16()
    with pytest.raises(ConfigError, match=f"{NORM} has moved"):
        WeightReceiver(store, targets, index=0, count=1)

    # Neither a copy that is meant as one, nor a change that leaves the memory in use, is refused.
    staged = copy.deepcopy(engine.state_dict())
    with WeightReceiver(store, staged, index=0, count=1) as receiver:
        engine.float()
        receiver.receive()
    wrapper = torch.nn.ModuleList([engine])
    with WeightReceiver(store, engine.state_dict(), index=0, count=1) as receiver:
        del wrapper
        engine.float().model.norm = torch.nn.Sequential(engine.model.norm)
        receiver.receive()
    assert staged[NORM].equal(expected.bfloat16())
    assert engine.model.norm[0].weight.equal(expected)


def test_targets_that_their_model_has_left_are_refused(source):
    run_ends(send_to_the_moved, receive_after_a_move, Layout(), 1, source)


def unlike_its_config(groups, **changes):
    written = tiny.config_of("llama", num_hidden_layers=1)
    config = training.convert_config(written, {"param_dtype": "fp32"}, groups=groups)
    spec = training.gpt_layer_spec(config, groups=groups)
    sizes = training.gpt_model_kwargs(written) | changes
    groups.rng.seed(1)
    return training.get_model(lambda **own: GPTModel(config, spec, **sizes, **own), groups=groups)


UNLIKE = {
    "has 80 tokens": {"vocab_size": 80},
    "an output layer of its own": {"share_embeddings_and_output_weights": False},
}


def send_another_vocabulary(store, layout, source):
    with trainer(store, layout, source) as (model, groups):
        for message, changes in UNLIKE.items():
            with pytest.raises(ConfigError, match=message):
                WeightSender(unlike_its_config(groups, **changes), store, receivers=1)
        for _ in range(2):
            with pytest.raises(ConfigError, match="its target is"):
                WeightSender(model, store, receivers=1)


def receive_another_vocabulary(store, index, source):
    cases = [(message, tiny.VOCAB) for message in UNLIKE]
    for message, rows in [*cases, ("its target is", 64), ("its target is", 68)]:
        with pytest.raises(ConfigError, match=message):
            WeightReceiver(store, {"lm_head.weight": torch.zeros(rows, 32)}, index=0, count=1)


def test_another_vocabulary_or_output_layer_is_refused_on_both_sides(source):
    run_ends(send_another_vocabulary, receive_another_vocabulary, Layout(), 1, source)
