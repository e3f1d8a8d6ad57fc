"""Train on four ranks, kill one in mid-step, and prove that every sample was trained on once.

    python examples/survive_a_lost_rank.py

The survivors go on in place. Under `torchrun`, which ends them, the same loop resumes from its
last checkpoint:

    torchrun --nproc-per-node 4 --max-restarts 1 examples/survive_a_lost_rank.py CHECKPOINTS
"""

import os
import signal
import sys
import tempfile

import torch
import torch.distributed as dist
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer import TransformerConfig

from pgkit import Layout
from pgkit.recovery import ResilientTrainer
from pgkit.testing import run_ranks
from pgkit.training import get_model, get_optimizer, gpt_layer_spec, wrap_model
from pgkit.witness import install_witness

STEPS, SAMPLES, VOCAB = 8, 4, 64
VICTIM, FATAL_STEP = 1, 5


def gpt(pre_process, post_process, pg_collection):
    config = TransformerConfig(
        num_layers=2,
        hidden_size=32,
        num_attention_heads=4,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        tensor_model_parallel_size=pg_collection.layout.tp,
    )
    spec = gpt_layer_spec(config)
    return GPTModel(config, spec, VOCAB, 16, pre_process, post_process, pg_collection=pg_collection)


def global_batch(step):
    """The same on every rank, and every time. A sample's id is its number in the run."""
    tokens = torch.randint(8, (SAMPLES, 1, 17), generator=torch.Generator().manual_seed(step))
    return [
        {"input_ids": row[:, :-1], "labels": row[:, 1:], "witness_ids": torch.full((1, 16), sample)}
        for sample, row in enumerate(tokens, start=step * SAMPLES)
    ]


def train(layout, checkpoints, with_fault):
    witness, ending = None, None

    def build(groups):
        nonlocal witness
        groups.rng.seed(1234)
        model = get_model(gpt, wrap_with_ddp=False)
        witness = install_witness(model, capacity=STEPS * SAMPLES)
        # With the distributed optimizer, the state would come from the checkpoint instead.
        model = wrap_model(model, ddp_config={"use_distributed_optimizer": False})
        return model, get_optimizer(model, {"lr": 1e-2})

    def fragile_loss(log_probs, microbatch):
        if with_fault and (dist.get_rank(), trainer.iteration) == (VICTIM, FATAL_STEP):
            os.kill(os.getpid(), signal.SIGKILL)
        return -log_probs

    def after_step(step, result):
        nonlocal ending
        if step == STEPS - 1:
            ending = result.loss, witness.audit(range(STEPS * SAMPLES))
        if with_fault and dist.get_rank() == trainer.layout.ranks[0]:
            print(f"step {step}: loss {result.loss:.6f} on {trainer.layout}", flush=True)

    with ResilientTrainer(layout, build, checkpoints, save_every=2, timeout=120) as trainer:
        trainer.train(global_batch, until=STEPS, after_step=after_step, loss_fn=fragile_loss)
    return ending


def main():
    layout = Layout(world_size=4, tp=2)
    if dist.is_torchelastic_launched():
        print(train(layout, sys.argv[1], os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"))
        return
    with tempfile.TemporaryDirectory() as folder:
        loss, audit = run_ranks(train, 4, layout, f"{folder}/run", True, expendable=[VICTIM])[-1]
        ((undisturbed, _),) = run_ranks(train, 1, Layout(1), f"{folder}/solo", False)
    print(f"last loss {loss:.6f}; on one rank without a fault {undisturbed:.6f}")
    print(audit)
    if not audit.ok or abs(loss - undisturbed) > 1e-5:
        sys.exit("The fault changed the result.")


if __name__ == "__main__":
    main()
