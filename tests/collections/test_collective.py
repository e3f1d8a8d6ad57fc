"""Every feature tells all members of a failure, a dead rank or a call out of step, in one way."""

import functools
import os
import signal

import pytest
import torch.distributed as dist
from megatron.core.models.gpt import GPTModel

from pgkit import ConfigError, Layout, PgkitError, ProcessGroupCollection, hf, training
from pgkit.checkpoint import load_checkpoint, save_checkpoint
from pgkit.reshard import Resharder
from pgkit.testing import run_ranks
from pgkit.witness import install_witness
from tests.models import global_batch

pytestmark = pytest.mark.newest
LLAMA = {
    "model_type": "llama",
    "vocab_size": 64,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


def calls_on(groups, folder):
    """Each public call that all members make, by the words that an error has for it."""
    config = training.convert_config(LLAMA, groups=groups)

    def provide(**chunk):
        spec = training.gpt_layer_spec(config)
        return GPTModel(config, spec, **training.gpt_model_kwargs(LLAMA), **chunk)

    build = functools.partial(training.get_model, provide, wrap_with_ddp=False, groups=groups)
    chunks, other = build(), build()
    witness = install_witness(chunks, 4)
    model = training.wrap_model(chunks)
    optimizer = training.get_optimizer(model, {"lr": 1e-3})
    batch = global_batch(0, ((1, 4),))
    save_checkpoint(folder, 0, model)
    return {
        "build a model": build,
        "wrap a model": lambda: training.wrap_model(other),
        "make an optimizer": lambda: training.get_optimizer(model, {"lr": 1e-3}),
        "run train_step": lambda: training.train_step(model, optimizer, batch),
        "run compute_log_probs": lambda: training.compute_log_probs(model, batch),
        "save a checkpoint": lambda: save_checkpoint(folder, 1, model),
        "load a checkpoint": lambda: load_checkpoint(folder, model),
        "load a model": lambda: hf.from_pretrained(folder / "hf", groups=groups),
        "save a model": lambda: hf.save_pretrained(model, folder / "hf", progress=False),
        "iterate over weights": lambda: list(hf.iter_weights(model)),
        "install a witness": lambda: install_witness(other, 4),
        "audit ids": witness.audit,
        "run a Resharder": Resharder(model, other).run,
    }


@pytest.mark.ranks(3)
def test_calls_out_of_step_are_named_on_every_member_and_do_no_harm(tmp_path):
    with ProcessGroupCollection.create(Layout(3), timeout=60) as groups:
        calls = calls_on(groups, tmp_path)
        for usual in ("run train_step", "save a checkpoint"):
            for stray in sorted(calls.keys() - {usual}):
                told = f"out of step: ranks 0, 2 came to {usual}, but rank 1 came to {stray}"
                with pytest.raises(ConfigError, match=told):
                    calls[stray if dist.get_rank() == 1 else usual]()
        in_background = functools.partial(save_checkpoint, tmp_path, 2, async_save=True)
        with pytest.raises(ConfigError, match="out of step: rank 0 came to save a checkpoint"):
            calls["audit ids"]() if dist.get_rank() else in_background({}, groups=groups).wait()
        assert not calls["run train_step"]().skipped
        assert calls["load a checkpoint"]().iteration == 0


def lose_rank_2(name, folder):
    groups = ProcessGroupCollection.create(Layout(4), timeout=60)
    call = calls_on(groups, folder)[name]
    store = dist.distributed_c10d._get_default_store()
    store.set(f"ready {dist.get_rank()}", "")
    if dist.get_rank() == 2:
        store.wait([f"ready {rank}" for rank in range(4)])
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(PgkitError) as raised:
        call()
    return isinstance(raised.value, RuntimeError), str(raised.value)


@pytest.mark.parametrize("name", ["run train_step", "save a model", "audit ids", "run a Resharder"])
def test_a_dead_rank_is_named_on_every_survivor_long_before_the_timeout(name, tmp_path):
    results = run_ranks(lose_rank_2, 4, name, tmp_path, expendable=[2], timeout=50)
    for is_runtime_error, message in (results[rank] for rank in (0, 1, 3)):
        assert is_runtime_error
        assert f"Rank 2 died or timed out while all were to {name}" in message
