"""The `pgkit` command."""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from pgkit.errors import PgkitError

__all__ = ["main"]

# Each names a module with add_arguments(parser) and run(arguments), which returns the exit
# status. Only the chosen one is imported, since some load torch and Megatron.
_COMMANDS = {
    "run": "run an unchanged Megatron program on explicit groups, and on CPUs if need be",
    "check": "compare a program with itself, run without model parallelism",
    "demo": "train, save and resume a Megatron MoE model on local ranks",
    "layout": "draw a layout, or list those that a model can take",
    "doctor": "check that a cluster can form a layout's groups",
    "inspect": "list or verify the checkpoints in a directory",
    "export": "turn a checkpoint into Hugging Face files",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        prog="pgkit", description="Explicit process groups for Megatron-Core."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if words[:1] == [name]:
            import_module(f"pgkit.cli.{name}").add_arguments(command)
    arguments = parser.parse_args(words)
    try:
        status: int = import_module(f"pgkit.cli.{arguments.command}").run(arguments)
        sys.stdout.flush()
    except PgkitError as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr)
        return 2 if isinstance(error, ValueError) else 1
    except BrokenPipeError:  # as under `head`; Python flushes again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except KeyboardInterrupt:
        return 130
    return status
