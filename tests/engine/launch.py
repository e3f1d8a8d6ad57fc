"""`python -m tests.engine.launch FOLDER NAME...` runs functions of `on_ranks` on two ranks."""

import json
import sys
from pathlib import Path

from pgkit.testing import run_ranks


def call_each(folder, names):
    from tests.engine import on_ranks  # the launcher itself is spared Megatron's import

    return {name: getattr(on_ranks, name)(folder) for name in names}


if __name__ == "__main__":
    folder, names = Path(sys.argv[1]), sys.argv[2:]
    found = run_ranks(call_each, 2, folder, names, timeout=400)[0]
    (folder / "found.json").write_text(json.dumps(found))
