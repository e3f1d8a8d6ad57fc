"""The real SmolLM2."""

import functools
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from pgkit import Layout, ProcessGroupCollection
from pgkit.hf import PretrainedError, from_pretrained, iter_weights
from pgkit.testing import run_ranks
from tests.hf import tiny

pytestmark = pytest.mark.hub
NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXAMPLE = Path(__file__).parents[2] / "examples" / "finetune_and_roll_out.py"


@pytest.fixture(scope="module")
def batch_and_logits():
    import transformers

    tokens = transformers.AutoTokenizer.from_pretrained(NAME)(
        "The capital of France is Paris, and the capital of Italy is", return_tensors="pt"
    ).input_ids
    batch = {"input_ids": tokens, "labels": tokens}
    return batch, tiny.expected_logits(tiny.reload(NAME, dtype=torch.float32), batch)


def logits_under(layout, batch):
    with ProcessGroupCollection.create(layout) as groups:
        model = from_pretrained(NAME, groups=groups, dtype="fp32", wrap_with_ddp=False)
        return tiny.logits_of(model, groups, batch)


@pytest.mark.slow
@pytest.mark.parametrize("layout", [Layout(pp=2), Layout(tp=3)], ids=str)
def test_real_model_gives_its_logits(layout, batch_and_logits):
    batch, expected = batch_and_logits
    for logits in run_ranks(logits_under, layout.world_size, layout, batch, timeout=600):
        torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)


def files_asked_for():
    import huggingface_hub

    asked, download = [], huggingface_hub.hf_hub_download

    @functools.wraps(download)
    def counted(name, file, **options):
        asked.append(file)
        return download(name, file, **options)

    huggingface_hub.hf_hub_download = counted
    with ProcessGroupCollection.create(Layout(pp=2)) as groups:
        model = from_pretrained(NAME, groups=groups, wrap_with_ddp=False)
        folder = Path(download(NAME, "config.json", local_files_only=True)).parent
        tiny.assert_same_bits(dict(iter_weights(model)), tiny.stored(folder))  # bf16, as stored
    return set(asked)


@pytest.mark.slow
def test_one_rank_of_a_machine_downloads():
    first, second = run_ranks(files_asked_for, 2, timeout=600)
    absent = {"adapter_config.json", "model.safetensors.index.json"}
    assert first == {"config.json", "generation_config.json", "model.safetensors"} | absent
    assert not second


@pytest.mark.ranks(2)
def test_a_name_that_cannot_be_fetched_raises_on_every_rank(tmp_path):
    assert "huggingface_hub.constants" not in sys.modules  # it reads these on import
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path))
    with (
        ProcessGroupCollection.create(Layout(tp=2)) as groups,
        pytest.raises(PretrainedError, match="'runs/tuned' is not a folder, and the hub did not"),
    ):
        from_pretrained("runs/tuned", groups=groups)


@pytest.mark.slow
def test_example_learns_rolls_out_and_exports(tmp_path):
    import transformers

    command = [sys.executable, EXAMPLE, tmp_path]
    printed = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert printed.returncode == 0, printed.stderr
    assert not re.search(r"(megatron|torch)/.*Warning", printed.stderr)
    answer = "pgkit moves weights between layouts."
    assert printed.stdout.count(answer) == 1
    assert printed.stdout.splitlines()[-1] == f"After: {answer}"

    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    chat = [{"role": "user", "content": "What is pgkit?"}]
    prompt = tokenizer.apply_chat_template(
        chat, add_generation_prompt=True, return_tensors="pt", return_dict=True
    )
    tokens = tiny.reload(tmp_path).generate(**prompt, max_new_tokens=12)
    new = tokens[0, prompt["input_ids"].size(1) :]
    assert tokenizer.decode(new, skip_special_tokens=True) == answer
    assert json.loads((tmp_path / "generation_config.json").read_text())["eos_token_id"] == new[-1]
