"""`pgkit export`."""

import argparse
import sys
import warnings

from pgkit.cli.terminal import new_console, print_notes, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("checkpoint", help="a directory of checkpoints, or one checkpoint's folder")
    add("folder", help="where to write; an earlier export there is replaced")
    add("--iteration", type=int, help="this one, and not the latest")
    add("--dtype", help="bf16, fp16 or fp32; the default is the model's own")
    add("--merge-lora", action="store_true", help="write the whole model, and not PEFT's adapter")
    add("--max-file-bytes", type=int, default=2**30, metavar="N", help="default: 1 GiB")
    add(
        "--ignore",
        action="append",
        default=[],
        metavar="PATTERN",
        help="Megatron's keys to leave out, such as 'value_head.*'; may be repeated",
    )
    add = parser.add_argument_group("for what the checkpoint does not record").add_argument
    add("--base", metavar="MODEL", help="the folder or hub name that the run started from")
    add("--config", metavar="FILE", help="a config.json that describes the model as it was built")
    add("--lora", metavar="FILE", help="PEFT's fields, as in an adapter_config.json")


def run(arguments: argparse.Namespace) -> int:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Megatron warns at length about absent GPU libraries
        from pgkit.hf.from_checkpoint.export import export_checkpoint

    flags = {name: value for name, value in vars(arguments).items() if name != "command"}
    done = export_checkpoint(**flags, progress=sys.stderr.isatty())
    print_notes(new_console(stderr=True), "note", "yellow", done.notes)
    what = "adapter" if done.is_adapter else "model"
    print(printable(f"Wrote the {what} of {done.checkpoint} to {arguments.folder}."))
    return 0
