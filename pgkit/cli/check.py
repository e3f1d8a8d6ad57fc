"""`pgkit check`: compare a program with itself, run without model parallelism."""

import argparse
import json
import os

from pgkit.arguments import as_count
from pgkit.check.program import check_program
from pgkit.cli.script import add_script, script_of
from pgkit.errors import ConfigError
from pgkit.layout.ranks import MAX_LOCAL_RANKS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "The exit status is 0 for equal, 1 for differs, and 2 for cannot compare. The keys of "
        "--json are outcome, layout, difference (kind, name, summary, step, ranks, error, cause, "
        "parameters), corrections, reason, compared, not_compared, largest_error and hang (waits, "
        "ended)."
    )
    parser.add_argument(
        "--nproc", type=int, required=True, metavar="N", help="start this many local ranks"
    )
    parser.add_argument(
        "--steps", type=int, default=2, metavar="N", help="optimizer steps to compare (default: 2)"
    )
    parser.add_argument(
        "--reference",
        metavar="ARGS",
        help="for the run without model parallelism: flags to add to the script's arguments, or "
        "other words to take their place",
    )
    parser.add_argument(
        "--corrections", action="store_true", help="keep pgkit's corrections of Megatron on"
    )
    parser.add_argument("--json", action="store_true", help="print the verdict as JSON")
    parser.add_argument(
        "--verbose", action="store_true", help="copy the program's output to standard error"
    )
    add_script(parser)


def run(arguments: argparse.Namespace) -> int:
    nproc = as_count("--nproc", arguments.nproc, most=MAX_LOCAL_RANKS)
    script, rest = script_of(arguments)
    if "TORCHELASTIC_RUN_ID" in os.environ:
        raise ConfigError("pgkit check starts ranks of its own. Run it without torchrun.")
    verdict = check_program(
        script,
        rest,
        module=arguments.module,
        nproc=nproc,
        steps=as_count("--steps", arguments.steps),
        reference=arguments.reference,
        corrections=arguments.corrections,
        verbose=arguments.verbose,
    )
    print(json.dumps(verdict.to_dict(), indent=2) if arguments.json else verdict)
    return verdict.status
