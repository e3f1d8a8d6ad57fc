"""Run the Python in the README and the docs.

A comment line before a block starts a program, and later blocks on the page continue it:
`<!-- ranks: 4 -->` runs it on ranks with torch.distributed initialised, `<!-- torchrun: 4 -->` on
ranks that initialise it themselves, `<!-- script -->` as a script, and `<!-- pytest -->` as a test
file. `<!-- not run: why -->` leaves out one block.
"""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from pgkit.testing import run_ranks

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^(?:<!-- ([^\n]*?) -->\n+)?```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def programs(pages):
    """The programs in `pages`, which maps each page's name to its text."""
    for name, text in pages.items():
        found = []
        for how, code in BLOCK.findall(text):
            if how.startswith("not run: "):
                continue
            if how or not found:
                found.append([how, ""])
            found[-1][1] += code
        for number, (how, code) in enumerate(found):
            marks = [pytest.mark.hub, pytest.mark.slow] if "HuggingFaceTB/" in code else []
            if how == "pytest":  # it starts two interpreters that import Megatron
                marks.append(pytest.mark.slow)
            if "transformers" in code:
                marks.append(pytest.mark.warm("transformers"))
            yield pytest.param(how, code, marks=marks, id=f"{name}-{number}")


PROGRAMS = list(programs({page.relative_to(ROOT): page.read_text() for page in PAGES}))


def execute(code):
    exec(compile(code, "example", "exec"), {"__name__": "example"})


@pytest.mark.parametrize(("how", "code"), PROGRAMS)
def test_example_runs(how, code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    launcher, _, size = how.partition(": ")
    if launcher in ("ranks", "torchrun"):
        backend = "gloo" if launcher == "ranks" else None
        run_ranks(execute, int(size), code, timeout=300, backend=backend)
        return
    assert how in ("script", "pytest"), "say how to run the page's first block"
    Path("test_example.py").write_text(code)
    runner = ["-m", "pytest"] if how == "pytest" else []
    subprocess.run([sys.executable, *runner, "test_example.py"], check=True, timeout=300)
