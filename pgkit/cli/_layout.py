"""`pgkit layout`: draw a layout, or list those that a model can take."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attrs

from pgkit._errors import ConfigError, LayoutError
from pgkit.cli._layout_drawing import print_layout
from pgkit.cli._layout_flags import add_layout_flags, given_layout_flags
from pgkit.cli._terminal import new_console
from pgkit.layout import Layout, _nodes, _svg
from pgkit.layout._checks import whole_number
from pgkit.layout._picture import MAX_DRAWN_RANKS
from pgkit.layout._roles import ROLES, check_role

_FORMAT_VERSION = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_layout_flags(parser)
    view = parser.add_argument_group("view")
    view.add_argument(
        "--gpus-per-node",
        type=int,
        default=_nodes.USUAL_GPUS_PER_NODE,
        metavar="N",
        help="ranks on each node (default: %(default)s)",
    )
    view.add_argument(
        "--role",
        action="extend",
        nargs="+",
        default=[],
        help="colour by these roles' groups (default: each axis larger than 1)",
    )
    view.add_argument("--rank", type=int, metavar="N", help="show this rank's groups")
    view.add_argument("--json", action="store_true", help="print JSON instead")
    view.add_argument("--svg", type=Path, metavar="FILE", help="also write the picture there")


def run(arguments: argparse.Namespace) -> int:
    gpus_per_node = whole_number("--gpus-per-node", arguments.gpus_per_node)
    layout, rank = Layout(**given_layout_flags(arguments)), arguments.rank
    _check_size(layout.world_size)
    roles = _checked_roles(arguments.role)
    if rank is not None:
        layout.coords(rank)  # refuses a rank that the layout lacks, before anything is written
    if arguments.svg:
        _write(arguments.svg, _svg.draw(layout, gpus_per_node, roles, rank))
    if arguments.json:
        data = _as_data(layout, gpus_per_node, roles or _nodes.DISTINCT_ROLES, rank)
        print(json.dumps({"version": _FORMAT_VERSION, **data}))
    else:
        print_layout(new_console(), layout, gpus_per_node, roles, rank)
    return 0


def _check_size(world_size: int) -> None:
    if world_size > MAX_DRAWN_RANKS:
        raise LayoutError(
            f"world_size={world_size} is more than this command shows. Give at most "
            f"{MAX_DRAWN_RANKS}, or ask Layout.group_of() in Python."
        )


def _checked_roles(roles: Sequence[str]) -> list[str]:
    for role in roles:
        check_role(role)
        if role not in ROLES:
            raise LayoutError(
                f"{role!r} belongs to a Megatron feature that layouts do not describe, so it has "
                f"no groups. Choose from {', '.join(_nodes.DISTINCT_ROLES)}."
            )
    return list(dict.fromkeys(roles))


def _write(path: Path, picture: str) -> None:
    try:
        path.write_text(picture, encoding="utf-8")
    except OSError as error:
        raise ConfigError(
            f"--svg {str(path)!r} cannot be written: {error.strerror}. Give another file."
        ) from error


def _as_data(
    layout: Layout, gpus_per_node: int, roles: Sequence[str], rank: int | None
) -> dict[str, Any]:
    data = {
        "layout": layout.to_dict(),
        "dp": layout.dp,
        "expt_dp": layout.expt_dp,
        "gpus_per_node": gpus_per_node,
        "nodes": _nodes.node_count(layout, gpus_per_node),
        "warnings": _nodes.crossing_warnings(layout, gpus_per_node),
    }
    if rank is None:
        return data | {"groups": {role: layout.groups(role) for role in roles}}
    return data | {
        "rank": rank,
        "node": rank // gpus_per_node,
        "coords": attrs.asdict(layout.coords(rank)),
        "group_of": {role: layout.group_of(role, rank) for role in roles},
    }
