"""`pgkit run`: run an unchanged Megatron program inside `replace_mpu()`."""

import argparse
import sys

from pgkit.arguments import as_count
from pgkit.cli.script import add_script, script_of
from pgkit.errors import PgkitError
from pgkit.layout.ranks import MAX_LOCAL_RANKS
from pgkit.runner import launchers
from pgkit.runner.local import launch
from pgkit.runner.rank import run_program


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--nproc",
        type=int,
        metavar="N",
        help="start this many local ranks (default: 1, or none under torchrun or srun)",
    )
    parser.add_argument(
        "--audit", action="store_true", help="end with the program's uses of global parallel state"
    )
    add_script(parser)


def run(arguments: argparse.Namespace) -> int:
    if arguments.nproc is not None:
        as_count("--nproc", arguments.nproc, most=MAX_LOCAL_RANKS)
    script, rest = script_of(arguments)
    if not launchers.is_one_rank(arguments.nproc):
        flags = [f"--{flag}" for flag in ("audit", "module") if getattr(arguments, flag)]
        outcome = launch(arguments.nproc or 1, "pgkit", ["run", *flags, script, *rest])
        if outcome.hang:
            print(f"pgkit: {outcome.hang}", file=sys.stderr)
            return 1
        if outcome.report:
            raise outcome.report
        return 0
    try:
        run_program(script, rest, module=arguments.module, audit=arguments.audit)
    except (PgkitError, BrokenPipeError, KeyboardInterrupt) as error:
        # The program raised it, so print a traceback. `main` would print only the message.
        sys.excepthook(type(error), error, error.__traceback__)
        return 130 if isinstance(error, KeyboardInterrupt) else 1
    return 0
