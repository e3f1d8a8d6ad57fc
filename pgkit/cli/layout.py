"""`pgkit layout`: draw a layout, or list those that a model can take."""

import argparse
import json
import math
from collections.abc import Sequence
from pathlib import Path

import attrs

from pgkit.arguments import Json
from pgkit.cli.layout_drawing import print_layout, print_modules
from pgkit.cli.layout_flags import add_layout_flags, given_layout_flags
from pgkit.cli.layout_model import print_layouts
from pgkit.cli.layout_modules import add_module_flags, given_layout, given_modules
from pgkit.cli.terminal import new_console
from pgkit.errors import ConfigError, LayoutError
from pgkit.estimate.layouts import describe_layouts
from pgkit.layout import Layout
from pgkit.layout.drawing import nodes, svg
from pgkit.layout.drawing.picture import MAX_DRAWN_RANKS, own_view
from pgkit.layout.ranks import whole_number

_FORMAT_VERSION = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_layout_flags(parser)
    add_module_flags(parser)
    view = parser.add_argument_group("view")
    view.add_argument(
        "--gpus-per-node",
        type=int,
        default=nodes.USUAL_GPUS_PER_NODE,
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
    view.add_argument(
        "--json",
        action="store_true",
        help="print JSON: layout, dp, expt_dp, nodes, warnings and every role's groups. With "
        "--rank, its node, coords and group_of replace groups. With --module, it prints modules",
    )
    view.add_argument("--svg", type=Path, metavar="FILE", help="also write the picture there")
    model = parser.add_argument_group("model", "List a model's layouts. Layout flags narrow them.")
    model.add_argument("--model", metavar="CONFIG", help="a Hugging Face config.json or its folder")
    model.add_argument("--dtype", default="bf16", help="of the weights (default: %(default)s)")
    model.add_argument(
        "--distributed-optimizer",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="whether replicas divide the optimizer's state among them",
    )
    model.add_argument(
        "--limit", type=int, default=30, metavar="N", help="rows to print (default: %(default)s)"
    )


def run(arguments: argparse.Namespace) -> int:
    gpus_per_node = whole_number("--gpus-per-node", arguments.gpus_per_node)
    if arguments.model is not None:
        _list_layouts(arguments, gpus_per_node)
    elif arguments.module:
        _draw_modules(arguments, gpus_per_node)
    else:
        _draw(arguments, gpus_per_node)
    return 0


def _draw(arguments: argparse.Namespace, gpus_per_node: int) -> None:
    layout, rank = given_layout(arguments), arguments.rank
    _check_size(layout.world_size)
    roles = _checked_roles(layout, arguments.role)
    if rank is not None:
        layout.coords(rank)  # refuses a rank that the layout lacks, before anything is written
    if arguments.svg:
        _write(arguments.svg, svg.draw(layout, gpus_per_node, roles, rank))
    if arguments.json:
        _print_json(_as_data(layout, gpus_per_node, roles or nodes.distinct_roles(layout), rank))
    else:
        print_layout(new_console(), layout, gpus_per_node, roles, rank)


def _draw_modules(arguments: argparse.Namespace, gpus_per_node: int) -> None:
    layouts, rank = given_modules(arguments), arguments.rank
    for layout in layouts.values():
        _check_size(layout.world_size)
    roles = list(dict.fromkeys(arguments.role))
    for role in roles:
        if not any(layout.groups(role) for layout in layouts.values()):
            raise LayoutError(f"No module has groups for {role!r}. Leave it out of --role.")
    if rank is not None and not any(rank in layout.ranks for layout in layouts.values()):
        raise LayoutError(f"Rank {rank} is in no module. Give --rank one of their ranks.")
    if arguments.svg:
        _write(arguments.svg, svg.draw_modules(layouts, gpus_per_node, roles, rank))
    if not arguments.json:
        print_modules(new_console(), layouts, gpus_per_node, roles, rank)
        return
    modules = {}
    for name, layout in layouts.items():
        own_roles, own_rank = own_view(layout, roles or nodes.distinct_roles(layout), rank)
        modules[name] = _as_data(layout, gpus_per_node, own_roles, own_rank)
    _print_json({"modules": modules})


def _list_layouts(arguments: argparse.Namespace, gpus_per_node: int) -> None:
    if arguments.module or arguments.ranks:
        raise ConfigError(
            "--model lists the layouts of one model, wherever its ranks are. "
            "Leave out --module and --ranks."
        )
    if arguments.svg or arguments.role or arguments.rank is not None:
        raise ConfigError(
            "--model lists layouts, and --svg, --role and --rank show one. "
            "Choose from the list, then give its sizes without --model."
        )
    fixed, limit = given_layout_flags(arguments), whole_number("--limit", arguments.limit)
    tp, pp, cp, ep, expt_tp = (
        whole_number(axis, fixed.get(axis, 1)) for axis in ("tp", "pp", "cp", "ep", "expt_tp")
    )
    whole_nodes = math.lcm(gpus_per_node, tp * cp * pp, expt_tp * ep * pp)
    _check_size(whole_number("world_size", fixed.setdefault("world_size", whole_nodes)))
    distributed = arguments.distributed_optimizer
    found = describe_layouts(arguments.model, fixed, gpus_per_node, arguments.dtype, distributed)
    if arguments.json:
        _print_json(found)
    else:
        print_layouts(new_console(), found, limit)


def _print_json(data: dict[str, object]) -> None:
    print(json.dumps({"version": _FORMAT_VERSION, **data}))


def _check_size(world_size: int) -> None:
    if world_size > MAX_DRAWN_RANKS:
        raise LayoutError(
            f"world_size={world_size} is more than this command shows. Give at most "
            f"{MAX_DRAWN_RANKS}, or ask Layout.group_of() in Python."
        )


def _checked_roles(layout: Layout, roles: Sequence[str]) -> list[str]:
    for role in roles:
        if not layout.groups(role):
            raise LayoutError(
                f"{layout!r} has no groups for {role!r}. "
                f"Choose from {', '.join(nodes.distinct_roles(layout))}."
            )
    return list(dict.fromkeys(roles))


def _write(path: Path, picture: str) -> None:
    try:
        path.write_text(picture, encoding="utf-8")
    except OSError as error:
        raise ConfigError(
            f"--svg {str(path)!r} cannot be written: {error.strerror}. Give another file."
        ) from error


def _as_data(layout: Layout, gpus_per_node: int, roles: Sequence[str], rank: int | None) -> Json:
    data = {
        "layout": layout.to_dict(),
        "dp": layout.dp,
        "expt_dp": layout.expt_dp,
        "gpus_per_node": gpus_per_node,
        "nodes": nodes.node_count(layout, gpus_per_node),
        "warnings": nodes.crossing_warnings(layout, gpus_per_node),
    }
    if rank is None:
        return data | {"groups": {role: layout.groups(role) for role in roles}}
    return data | {
        "rank": rank,
        "node": rank // gpus_per_node,
        "coords": attrs.asdict(layout.coords(rank)),
        "group_of": {role: layout.group_of(role, rank) for role in roles},
    }
