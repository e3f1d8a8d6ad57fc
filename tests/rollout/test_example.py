import re
import statistics
import subprocess
import sys
from pathlib import Path

import pytest

from tests.words import save_with_tokenizer

EXAMPLE = Path(__file__).parents[2] / "examples" / "grpo.py"


@pytest.mark.slow
def test_grpo_raises_the_reward_and_resumes_on_more_ranks(tmp_path):
    save_with_tokenizer(tmp_path / "model", "llama", num_hidden_layers=2)

    def rewards(ranks, steps):
        command = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--standalone",
            "--local-addr=127.0.0.1",
        ]
        command += [
            f"--nproc-per-node={ranks}",
            EXAMPLE,
            "--model=model",
            "--lr=1e-2",
            f"--steps={steps}",
        ]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stderr
        return {int(n): float(r) for n, r in re.findall(r"step (\d+) reward (\S+)", done.stdout)}

    first, resumed = rewards(1, 12), rewards(2, 16)
    assert [*first, *resumed] == list(range(16))
    assert statistics.mean(resumed.values()) > 2 * statistics.mean(first[step] for step in range(3))
    assert len(EXAMPLE.read_text().splitlines()) < 100
