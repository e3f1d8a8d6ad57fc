"""Megatron-Bridge, unedited, under `pgkit run`. `make test-bridge` installs it and runs this."""

import importlib.metadata
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.skipif(
    not any(importlib.metadata.distributions(name="megatron-bridge")),
    reason="needs Bridge",
)
PROGRAM = Path(__file__).with_name("bridge_program.py")


def trained_by_transformers(model, rows):
    matrices = [each for each in model.parameters() if each.dim() > 1]
    others = [each for each in model.parameters() if each.dim() == 1]
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": others, "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, lr=1e-2, eps=1e-4)
    for batch in rows.split(4):
        optimizer.zero_grad()
        model(batch, labels=batch).loss.backward()
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5) > 0.5
        optimizer.step()
    return model.state_dict()


def write_model_and_rows(folder):
    from transformers import Qwen3Config, Qwen3ForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "vocab_size": 256, "head_dim": 8}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    model = Qwen3ForCausalLM(Qwen3Config(num_hidden_layers=2, **sizes, **heads))
    model.save_pretrained(folder / "model")
    torch.save(rows := torch.randint(256, (12, 17)), folder / "rows.pt")
    return model, rows


@pytest.mark.parametrize("flags", [[], ["--use-decentralized-pg"]], ids=["mpu", "decentralized"])
def test_its_export_after_three_steps_at_tp_2_is_that_of_transformers(flags, tmp_path):
    from transformers import Qwen3ForCausalLM

    model, rows = write_model_and_rows(tmp_path)
    run = [sys.executable, "-m", "pgkit", "run", "--nproc", "2"]
    done = subprocess.run(
        [*run, PROGRAM, tmp_path, tmp_path / "out", *flags],
        env=os.environ | {"HF_HUB_OFFLINE": "1", "WANDB_MODE": "disabled"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("Transformer Engine is pgkit's") == 1
    exported = Qwen3ForCausalLM.from_pretrained(tmp_path / "out").state_dict()
    torch.testing.assert_close(exported, trained_by_transformers(model, rows))
    assert (tmp_path / "out/checkpoints/iter_0000003/.metadata").exists()


def test_pgkit_check_finds_its_loop_equal_and_saves_nothing(tmp_path):
    write_model_and_rows(tmp_path)
    check = [sys.executable, "-m", "pgkit", "check", "--nproc", "2"]
    done = subprocess.run(
        [*check, PROGRAM, tmp_path, tmp_path / "out", "--use-decentralized-pg"],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.startswith("equal: TP 2 with sequence parallelism"), done.stdout
    assert not (tmp_path / "out").exists()
