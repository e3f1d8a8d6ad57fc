"""`pgkit check` on the loop behind `pretrain_gpt.py`, and on a model from Hugging Face's files."""

import functools
import runpy
import sys

import pytest
import torch
import torch.distributed as dist

from pgkit import Layout, ProcessGroupCollection, hf, training
from tests.check.warm import check_main
from tests.programs.test_run import LOOP, PRETRAINING, needs_the_loop

pytestmark = pytest.mark.slow


def pretrain():
    flags = "--bf16 --tensor-model-parallel-size 2 --sequence-parallel --hidden-dropout 0.1"
    sys.argv = [str(LOOP), *PRETRAINING.split(), *flags.split()]
    runpy.run_path(sys.argv[0], run_name="__main__")


@pytest.mark.newest
@needs_the_loop
def test_megatrons_training_loop_is_equal():
    verdict = check_main(pretrain, 2)
    assert str(verdict).startswith("equal: TP 2 with sequence parallelism"), str(verdict)


def fine_tune(folder):
    dist.init_process_group()
    with ProcessGroupCollection.create(Layout(2, tp=2)) as groups:
        model = hf.from_pretrained(folder, groups=groups, dtype=torch.bfloat16)
        optimizer = training.get_optimizer(model, {"lr": 1e-3})
        rows = torch.randint(63, (2, 8), generator=torch.Generator().manual_seed(0))
        for _ in range(2):
            batch = [{"input_ids": rows[:, :-1], "labels": rows[:, 1:]}]
            training.train_step(model, optimizer, batch)


def test_a_program_on_pgkit_with_a_padded_vocabulary_is_equal(tmp_path):
    from transformers import Qwen3Config, Qwen3ForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 32, "vocab_size": 63, "head_dim": 4}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    Qwen3ForCausalLM(Qwen3Config(num_hidden_layers=1, **sizes, **heads)).save_pretrained(tmp_path)
    verdict = check_main(functools.partial(fine_tune, tmp_path), 2)
    assert verdict.outcome == "equal", str(verdict)
    assert verdict.compared["updated weights"] == 22
