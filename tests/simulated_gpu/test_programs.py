"""Whole programs under `torchrun`, unedited. Neither chooses its GPU, so pgkit has to."""

import re
import subprocess
import sys

import pytest
import torch

from tests.hf import tiny
from tests.test_docs import BLOCK, ROOT
from tests.words import save_with_tokenizer

pytestmark = pytest.mark.simulated_gpu
VOCAB = 1000


def torchrun(folder, *arguments):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    command += ["--local-addr=127.0.0.1", "--nproc-per-node=2", *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_readmes_example(tmp_path):
    code = BLOCK.search((ROOT / "README.md").read_text())[2]
    name = re.search(r'from_pretrained\("(.*?)"', code)[1]  # a folder of that name comes first
    model = tiny.reference("llama", vocab_size=VOCAB, num_hidden_layers=2, attention_dropout=0.0)
    model.save_pretrained(tmp_path / name)
    (tmp_path / "train.py").write_text(code + 'print(f"<{next(model[0].parameters()).device}>")')
    output = torchrun(tmp_path, "train.py")

    assert sorted(re.findall("<(.*?)>", output)) == ["cuda:0", "cuda:1"]
    tokens = torch.randint(VOCAB, (2, 17), generator=torch.Generator().manual_seed(0))
    loss = float(re.search(r"\d+\.\d{4}", output)[0])
    assert loss == pytest.approx(model(tokens, labels=tokens).loss.item(), abs=2e-4)


def test_the_grpo_example(tmp_path):
    save_with_tokenizer(tmp_path / "model", "llama", num_hidden_layers=2)
    output = torchrun(tmp_path, ROOT / "examples" / "grpo.py", "--model=model", "--steps=2")
    assert re.findall(r"step (\d+) reward \d\S+ entropy \d", output) == ["0", "1"]
    assert any((tmp_path / "grpo-run").iterdir())
