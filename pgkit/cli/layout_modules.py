"""The flags of `pgkit layout` that place layouts on ranks: `--ranks` and `--module`."""

import argparse
import re
from collections.abc import Sequence

from pgkit.arguments import Json
from pgkit.cli.layout_flags import given_layout_flags
from pgkit.errors import LayoutError
from pgkit.layout import Layout
from pgkit.layout.drawing.picture import MAX_DRAWN_RANKS


class _NextModule(argparse.Action):
    """Notes the name with the flags that came before it, and clears those for this module's."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: object,
        option_string: str | None = None,
    ) -> None:
        before = _flags_of(namespace)
        vars(namespace).update(dict.fromkeys(before))
        namespace.module = [*namespace.module, (values, before)]


def add_module_flags(parser: argparse.ArgumentParser) -> None:
    flags = parser.add_argument_group(
        "modules",
        "Layout flags after a --module are its own. Those before the first one are for all.",
    )
    flags.add_argument(
        "--module", action=_NextModule, default=[], metavar="NAME", help="begin a module's layout"
    )
    flags.add_argument("--ranks", help="the global ranks of a layout, such as 4-7 or 0,2,8-11")


def given_layout(arguments: argparse.Namespace) -> Layout:
    return _layout_of(_flags_of(arguments))


def given_modules(arguments: argparse.Namespace) -> dict[str, Layout]:
    names, before = zip(*arguments.module, strict=True)
    for_all, *own_flags = *before, _flags_of(arguments)
    layouts = {}
    for name, own in zip(names, own_flags, strict=True):
        if name in layouts:
            raise LayoutError(f"--module {name} is given twice. Give each module its own name.")
        shared = for_all | ({"world_size": None} if "ranks" in own else {})
        try:
            layouts[name] = _layout_of(shared | own)
        except LayoutError as error:
            raise LayoutError(f"In --module {name}: {error}") from error
    return layouts


def _flags_of(arguments: argparse.Namespace) -> Json:
    placed = {} if arguments.ranks is None else {"ranks": arguments.ranks}
    return given_layout_flags(arguments) | placed


def _layout_of(flags: Json) -> Layout:
    placed: Json = {"ranks": _read_ranks(flags["ranks"])} if "ranks" in flags else {}
    return Layout(**flags | placed)


def _read_ranks(written: str) -> Sequence[int]:
    ranks: list[int] = []
    for part in written.split(","):
        found = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", part.strip())
        run = range(int(found[1]), int(found[2] or found[1]) + 1) if found else range(0)
        if not run or len(ranks) + len(run) > MAX_DRAWN_RANKS:
            raise LayoutError(
                f"--ranks {written!r} cannot be used. Give ranks and rising runs of them, such as "
                f"4-7 or 0,2,8-11, and at most {MAX_DRAWN_RANKS} in all."
            )
        ranks += run
    return ranks
