"""Read the registry of patches: which lack a target, and the page that lists them all.

`python -m pgkit.doctor.patches > docs/patches.md` writes that page.
"""

import pkgutil
from collections.abc import Iterator
from importlib import import_module

from pgkit.upstream.patches import PATCHES, Patch, Scope

PACKAGES_WITH_PATCHES = ("upstream", "emulation", "models", "families", "training")
# They import mamba-ssm and other packages that no other model needs.
_OF_MAMBA = (
    "pgkit.upstream.megatron.mamba",
    "pgkit.models.layers.mamba",
    "pgkit.models.layers.hybrid_stack",
)
_INTRODUCTION = """\
<!-- Written by `python -m pgkit.doctor.patches > docs/patches.md`. Edit the patches, not this. -->

# Patches

pgkit drives the installed Megatron and torch, and edits none of their files. This page lists all
that it changes in them while a program runs. To read a patch, search the package for its name.

| kind | what it is for |
| --- | --- |
| glue | It lets Megatron work on a collection, or gives one of pgkit's features a way in. |
| correction | Without it, Megatron gives several ranks other gradients than one rank gets. |
| speed | It gives the same result in less time or memory. |
| emulation | It stands in for CUDA, Transformer Engine or Apex on a CPU. |

A patch looks up its targets when it is first used. If your version of Megatron or torch lacks one,
the feature that needs the patch raises an error that names the patch, the target and that version.
A speed patch turns off instead, and one that few programs need turns off with a warning.
`pgkit doctor` lists every target that is missing. Below, a name that begins with a dot is in
`megatron.core`.
"""


def all_patches(without: tuple[str, ...] = ()) -> list[Patch]:
    """A patch is registered when its module is imported, so this imports them all."""
    for name in PACKAGES_WITH_PATCHES:
        package = import_module(f"pgkit.{name}")
        for module in pkgutil.walk_packages(package.__path__, f"pgkit.{name}."):
            if module.name not in without:
                import_module(module.name)
    return sorted(PATCHES.values(), key=lambda each: (each.kind, each.name))


def missing_targets() -> Iterator[tuple[str, bool]]:
    """A message for each, and whether no collection can be activated without it."""
    try:
        for name in _OF_MAMBA:
            import_module(name)
    except Exception as error:
        yield f"Hybrid models cannot be built, since Megatron's Mamba fails: {error!r:.200}", False
    for each in all_patches(without=_OF_MAMBA):
        essential = each.scope in (Scope.COLLECTION, Scope.ACTIVATE) and not each.needed_by
        note = " It is only for speed, and is off." if each.kind == "speed" else ""
        for target, cause in each.missing.items():
            yield each.describe_missing(target, cause) + note, essential


def page() -> str:
    patches, lines = all_patches(), [_INTRODUCTION]
    for scope in Scope:
        lines += [f"## {scope}\n", "| patch | kind | reason | targets |", "| --- " * 4 + "|"]
        lines += [_row(each) for each in patches if each.scope is scope]
        lines.append("")
    return "\n".join(lines)


def _row(patch: Patch) -> str:
    limits = (("from", patch.since), ("before", patch.before))
    versions = "".join(f", {word} {minor[0]}.{minor[1]}" for word, minor in limits if minor)
    groups = (
        ("", patch.targets),
        ("adds ", patch.adds),
        ("where present, ", patch.where_present),
        ("uses ", patch.uses),
    )
    targets = "; ".join(label + _listed(paths) for label, paths in groups if paths)
    return f"| `{patch.name}` | {patch.kind}{versions} | {patch.reason} | {targets} |"


def _listed(paths: tuple[str, ...]) -> str:
    """Names of one module or class are written after it, in braces."""
    by_owner: dict[str, list[str]] = {}
    for path in paths:
        owner, _, name = path.replace(":", ".").rpartition(".")
        by_owner.setdefault(owner, []).append(name)
    return ", ".join(
        f"`{owner}.{names[0]}`" if len(names) == 1 else f"`{owner}.{{{', '.join(names)}}}`"
        for owner, names in by_owner.items()
    )


if __name__ == "__main__":
    print(page(), end="")
