"""The run that each release saved here. Every later version must resume it.

To add a release, unpack its code with `git archive`, and in this folder run:

    PYTHONPATH=THAT_CODE python run.py 0.3.tar.xz

0.1 is commit de51ca0, and 0.2 is e42f395. Both ran on torch 2.13 and megatron-core 0.16.1. An
archive has the checkpoint, and in `next.json` what the run that saved it went on to get.
"""

import contextlib
import json
import sys
import tarfile
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from megatron.core.models.gpt import GPTModel
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

from pgkit import ConfigError, Layout, ProcessGroupCollection, training
from pgkit.checkpoint import load_checkpoint, save_checkpoint
from pgkit.recovery import Recovery
from pgkit.reshard import plan_reshard
from pgkit.testing import run_ranks
from pgkit.witness import install_witness

LAYOUT = Layout(2, tp=2)
LLAMA = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_attention_heads": 2,
    "vocab_size": 15,  # so TP 2 pads it
    "initializer_range": 0.3,
}


class Run:
    def __init__(self, groups, seed, **changes):
        groups.rng.seed(seed)
        described = LLAMA | changes
        config = training.convert_config(described, {"param_dtype": "fp32"}, groups=groups)

        def provide(**chunk):
            spec = training.gpt_layer_spec(config)
            return GPTModel(config, spec, **training.gpt_model_kwargs(described), **chunk)

        chunks = training.get_model(provide, wrap_with_ddp=False, groups=groups)
        self.groups, self.witness = groups, install_witness(chunks, 16)
        self.model = training.wrap_model(chunks)
        settings = {"lr": 0.02, "min_lr": 0.001, "weight_decay": 0.1, "adam_eps": 1e-5}
        self.optimizer = training.get_optimizer(self.model, settings)
        self.scheduler = OptimizerParamScheduler(
            self.optimizer, 0.005, 0.02, 0.001, 1, 8, "cosine", 0.1, 0.2, 8, "linear"
        )
        self.state = (self.model, self.optimizer, self.scheduler)

    def step(self, number, *, trained=2):
        """It takes two samples, and trains on the first `trained`."""
        ids = self.witness.allocate(2, optimizer=self.optimizer)
        rows = (torch.arange(14).view(2, 1, 7) ** 2 + number) % 15
        batch = [
            {"input_ids": row[:, :-1], "labels": row[:, 1:], "witness_ids": torch.full((1, 6), own)}
            for row, own in zip(rows[:trained], ids, strict=False)
        ]
        own_share = batch[self.groups.dp.rank() :: self.groups.dp.size()]
        result = training.train_step(self.model, self.optimizer, own_share)
        self.scheduler.step(1)
        return result

    def go_on(self):
        with self.groups.activate():
            draws = torch.rand(2).tolist()
        return {"draws": draws, "losses": [self.step(number).loss for number in (2, 3, 4)]}


def write(folder):
    with ProcessGroupCollection.create(LAYOUT) as groups:
        run = Run(groups, seed=5)
        run.step(0, trained=1)
        save_checkpoint(folder / "scratch", 1, run.model)
        loaded = load_checkpoint(folder / "scratch", run.model, weights_only=True)
        result = run.step(1)
        extra = {
            "result": result,
            "audit": run.witness.audit(),
            "coords": LAYOUT.coords(1),
            "loaded": loaded,
            "plan": plan_reshard(LLAMA, LAYOUT, Layout(1)),
            "vocabulary": training.gpt_model_kwargs(LLAMA, groups=groups)["vocab_size"],
        }
        save_checkpoint(folder / "saved", 2, *run.state, extra=extra)
        with contextlib.suppress(ConfigError):  # 0.1 and 0.2 refuse to save a Layout
            extra |= {"layout": LAYOUT, "recovery": Recovery((3,), LAYOUT, "replicas", 1, 0.5)}
            save_checkpoint(folder / "saved", 2, *run.state, extra=extra)
        found = run.go_on() | {"last_loss": result.loss}
    if dist.get_rank() == 0:
        (folder / "saved" / "next.json").write_text(json.dumps(found))


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        run_ranks(write, 2, Path(scratch), timeout=300)
        with tarfile.open(sys.argv[1], "w:xz") as archive:
            archive.add(Path(scratch, "saved"), ".", filter=anonymous)
