"""`pgkit demo`: read the flags and the text, and start the ranks."""

import argparse
import os
from pathlib import Path

from pgkit.cli.layout_flags import add_layout_flags, given_layout_flags
from pgkit.demo import SEQUENCE_LENGTH, run_on_rank
from pgkit.errors import ConfigError
from pgkit.layout import Layout
from pgkit.testing import run_ranks

_DEFAULT_SIZES = {"tp": 2, "pp": 2, "ep": 2, "expt_tp": 1}
_MOST_TEXT_BYTES = 2**24


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Without any size flag, the layout is --tp 2 --pp 2 --ep 2 --expt-tp 1."
    add_layout_flags(parser)
    parser.add_argument(
        "--text",
        type=Path,
        metavar="FILE",
        help="train on the first 16 MiB of this file (default: Python's language reference)",
    )
    parser.add_argument("--steps", type=int, default=30, metavar="N", help="default: 30")
    parser.add_argument(
        "--checkpoint-dir",
        type=Path,
        metavar="DIR",
        help="keep the checkpoint here; on several machines, a folder that all of them see",
    )


def run(arguments: argparse.Namespace) -> int:
    flags = given_layout_flags(arguments)
    if flags.keys() <= {"world_size", "order"}:
        flags |= _DEFAULT_SIZES
    launched = "RANK" in os.environ and "WORLD_SIZE" in os.environ
    if launched:
        started = int(os.environ["WORLD_SIZE"])
        if flags.setdefault("world_size", started) != started:
            raise ConfigError(
                f"--world-size is {flags['world_size']}, but the launcher started {started} ranks. "
                "Leave the flag out."
            )
    if arguments.steps < 2:
        raise ConfigError(f"--steps {arguments.steps} leaves none to resume. Give 2 or more.")
    layout = Layout(**flags)
    job = (layout, _read_text(arguments.text), arguments.steps, arguments.checkpoint_dir)
    if launched:
        return run_on_rank(*job)
    print(f"Starting {layout.world_size} CPU ranks...", flush=True)
    return max(run_ranks(run_on_rank, layout.world_size, *job, timeout=float("inf")))


def _read_text(path: Path | None) -> bytes:
    if path is None:
        from pydoc_data.topics import topics

        return "\n".join(topics.values()).encode()
    try:
        with path.open("rb") as file:
            text = file.read(_MOST_TEXT_BYTES)
    except OSError as error:
        raise ConfigError(f"--text {path}: {error.strerror}. Give a readable file.") from error
    if len(text) <= SEQUENCE_LENGTH:
        raise ConfigError(f"--text {path} has {len(text)} bytes. Give more than {SEQUENCE_LENGTH}.")
    return text
