"""`pgkit inspect`."""

import argparse
import json
import sys
import warnings
from pathlib import Path

from rich.filesize import decimal

from pgkit.arguments import Json
from pgkit.cli.terminal import new_console, printable, table_of
from pgkit.layout import Layout


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", help="a directory of checkpoints, or one checkpoint's folder")
    parser.add_argument("--iteration", type=int, help="only this one")
    parser.add_argument("--verify", action="store_true", help="read all bytes and check checksums")
    parser.add_argument("--json", action="store_true", help="print JSON, for scripts")


def run(arguments: argparse.Namespace) -> int:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Megatron warns at length about absent GPU libraries
        from pgkit.checkpoint.storage.listing import list_checkpoints

    found = list_checkpoints(
        arguments.directory, iteration=arguments.iteration, verify=arguments.verify
    )
    if arguments.json:
        print(json.dumps(found, indent=2))
    else:
        _show(found["checkpoints"])
        for problem in found["problems"]:
            print(printable(problem), file=sys.stderr)
    return 1 if found["problems"] else 0


def _show(checkpoints: list[Json]) -> None:
    # In a pipe, rows stay whole for grep.
    console = new_console(width=None if sys.stdout.isatty() else 10_000)
    rows = [
        (
            "" if each["iteration"] is None else str(each["iteration"]),
            Path(each["path"]).name + (" (latest)" if each["latest"] else ""),
            each["written_by"] or "",
            Layout.from_dict(each["layout"]) if each["layout"] else "",
            "" if each["bytes"] is None else decimal(each["bytes"]),
            "DAMAGED" if each["problems"] else "verified" if each["verified"] else "not verified",
        )
        for each in checkpoints
    ]
    headings = ("iteration", "folder", "written by", "layout", "size", "state")
    console.print(table_of(headings, rows, words=set(headings) - {"size"}))
    readable = [each for each in checkpoints if each["tensors"]]
    if not readable:
        return
    chosen = next((each for each in readable if each["latest"]), readable[-1])
    tensors = [
        (tensor["key"], tuple(tensor["shape"]), tensor["dtype"], decimal(tensor["bytes"]))
        for tensor in chosen["tensors"]
    ]
    words = (printable(f"key in {Path(chosen['path']).name}"), "shape", "dtype")
    console.print("", table_of((*words, "size"), tensors, words=words))
