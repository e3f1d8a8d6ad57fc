"""The flags that describe a layout, the same in every command."""

import argparse

from pgkit.arguments import Json

_FLAGS = {
    "world_size": "number of ranks",
    "tp": "tensor-parallel size",
    "pp": "pipeline-parallel size",
    "cp": "context-parallel size",
    "ep": "expert-parallel size",
    "expt_tp": "tensor-parallel size inside experts (default: --tp)",
    "vpp": "model chunks per pipeline stage",
    "optimizer_instances": "whole copies of the distributed optimizer's state",
}


def add_layout_flags(parser: argparse.ArgumentParser) -> None:
    flags = parser.add_argument_group("layout")
    for name, meaning in _FLAGS.items():
        flags.add_argument(f"--{name.replace('_', '-')}", type=int, metavar="N", help=meaning)
    flags.add_argument("--order", help="axes, fastest first (default: tp-cp-ep-dp-pp)")
    flags.add_argument(
        "--hcp", type=int, nargs="+", metavar="N", help="levels of hierarchical context parallelism"
    )
    flags.add_argument(
        "--dynamic-cp",
        action="store_true",
        default=None,
        help="groups for dynamic context parallelism",
    )


def given_layout_flags(arguments: argparse.Namespace) -> Json:
    """The flags that the user gave, as keyword arguments for `Layout`."""
    values = {name: getattr(arguments, name) for name in (*_FLAGS, "order", "hcp", "dynamic_cp")}
    return {name: value for name, value in values.items() if value is not None}
