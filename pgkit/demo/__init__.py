"""The job of `pgkit demo`. Importing this loads neither torch nor Megatron."""

from pathlib import Path

from pgkit.layout import Layout

SEQUENCE_LENGTH = 48


def run_on_rank(layout: Layout, text: bytes, steps: int, directory: Path | None) -> int:
    import pgkit.upstream.megatron  # noqa: F401
    from pgkit.demo.job import run_job

    return run_job(layout, text, steps, directory)
