"""The user's script and its arguments, as `pgkit run` and `pgkit check` take them."""

import argparse
import os

from pgkit.errors import ConfigError


def add_script(parser: argparse.ArgumentParser) -> None:
    parser.allow_abbrev = False  # or the script's own flags might be taken for the command's
    parser.add_argument(
        "-m", "--module", action="store_true", help="the script is a module, as with python -m"
    )
    parser.add_argument("script", nargs=argparse.PARSER, help="the script, then its arguments")


def script_of(arguments: argparse.Namespace) -> tuple[str, list[str]]:
    """The script or module, and the words that follow it."""
    script, *rest = arguments.script[1:] if arguments.script[0] == "--" else arguments.script
    if not (arguments.module or os.path.isfile(script)):
        raise ConfigError(f"{script!r} is not a file. Give a Python script, or -m and a module.")
    return script, rest
