"""Read `create(options=...)`: how each role's communicator is made."""

import os
from collections.abc import Mapping
from pathlib import Path

import attrs
import yaml

from pgkit.arguments import as_count, as_flag, as_timeout
from pgkit.collections.backends import checked_backend
from pgkit.errors import ConfigError, did_you_mean
from pgkit.layout.roles import ALL_ROLES, FEATURE_ROLES, ROLES

# Where Megatron's YAML file and `high_priority_stream_groups` have another name for a role.
_ROLE_NAMED = {
    "ep_tp": "expt_tp",
    "tp_ep_mp": "tp_ep",
    "ep_dp": "expt_dp",
    "intra_ep_dp": "intra_expt_dp",
    "inter_ep_dp": "inter_dist_opt",
    "intra_dist_opt_instance": "intra_dist_opt",
    "gtp_remat_dp": "dp_gtp_remat",
    "gtp_remat_dp_cp": "dp_cp_gtp_remat",
    "ep_gtp_remat_dp": "expt_dp_gtp_remat",
    "tp_ep_gtp_remat_pp": "tp_ep_pp_with_egtp_remat",
}
ROLE_NAMES = (*ROLES, *FEATURE_ROLES, *_ROLE_NAMED)

_NCCL_COUNTS = (
    "cga_cluster_size",
    "min_ctas",
    "max_ctas",
    "nvls_ctas",
    "cta_policy",
    "blocking",
    "split_share",
    "collnet_enable",
    "traffic_class",
)
_FLAGS = ("high_priority", "sharp")
# option: {role: the role of the second communicator that it asks for}
_SECONDS = {
    "gloo": {role.removesuffix("_gloo"): role for role in ALL_ROLES if role.endswith("_gloo")},
    "all_gather": {
        "dp_cp": "dp_cp_ag",
        "intra_dp_cp": "dp_cp_ag",
        "expt_dp": "expt_dp_ag",
        "intra_expt_dp": "expt_dp_ag",
    },
}
_OPTIONS = ("backend", "timeout", *_FLAGS, *_SECONDS, "net_name", *_NCCL_COUNTS)
_MAX_FILE_BYTES = 1 << 16


@attrs.frozen
class GroupOptions:
    """How one communicator is made. `None` stands for what the collection has."""

    backend: str | None = None
    timeout: float | None = None
    high_priority: bool = False
    sharp: bool = False
    nccl: tuple[tuple[str, int | str], ...] = ()


@attrs.frozen
class Options:
    """All roles' options. `seconds` maps a second communicator, such as `dp_gloo`, to its role."""

    by_role: dict[str, GroupOptions] = attrs.Factory(dict)
    seconds: dict[str, str] = attrs.Factory(dict)

    def terms(self) -> dict[str, object]:
        """What the members must agree on."""
        given = attrs.filters.exclude(type(None))
        terms: dict[str, object] = {
            f"options[{role!r}]": attrs.asdict(options, filter=given)
            for role, options in self.by_role.items()
        }
        return terms | {f"the role of {second}": role for second, role in self.seconds.items()}


def read_options(options: object) -> Options:
    if options is None:
        return Options()
    if isinstance(options, str | os.PathLike):
        options = read_yaml(options)
    found, written_as = Options(), dict[str, str]()
    for name, settings in _mapping("options", options).items():
        if name not in ROLE_NAMES:
            raise ConfigError(
                f"options has {name!r}, which is not a role that takes options."
                f"{did_you_mean(name, ROLE_NAMES)} Choose from {', '.join(ROLES | FEATURE_ROLES)}."
            )
        role = _ROLE_NAMED.get(name, name)
        if written_as.setdefault(role, name) != name:
            raise ConfigError(f"options has both {written_as[role]!r} and {name!r}. Keep one.")
        _read_role(
            found, role, _mapping(f"options[{name!r}]", {} if settings is None else settings)
        )
    if len(sharp := [role for role, own in found.by_role.items() if own.sharp]) > 1:
        raise ConfigError(f"options has sharp=True for {sharp}. NCCL gives it to one. Keep one.")
    return found


def read_yaml(path: str | os.PathLike[str]) -> object:
    try:
        with Path(path).expanduser().open("rb") as file:
            text = file.read(_MAX_FILE_BYTES + 1)
        if len(text) <= _MAX_FILE_BYTES:
            return yaml.safe_load(text) or {}
        fault = f"It is larger than {_MAX_FILE_BYTES} bytes"
    except (OSError, ValueError, yaml.YAMLError, RecursionError) as error:
        fault = str(error)
    raise ConfigError(
        f"The options file {os.fspath(path)!r} cannot be read: {fault}. "
        "Give a YAML file that maps roles to their options."
    )


def _mapping(name: str, value: object) -> dict[str, object]:
    if not isinstance(value, Mapping):
        raise ConfigError(
            f"{name} is a {type(value).__name__}. Give options like {{'tp': {{'max_ctas': 8}}}}."
        )
    return dict(value)


def _read_role(found: Options, role: str, written: dict[str, object]) -> None:
    def label(option: str) -> str:
        return f"options[{role!r}][{option!r}]"

    given = {name: value for name, value in written.items() if value is not None}
    if as_flag(label("is_high_priority_stream"), given.pop("is_high_priority_stream", None)):
        given["high_priority"] = True
    for name, value in given.items():
        if name not in _OPTIONS:
            raise ConfigError(
                f"{label(name)} is not an option.{did_you_mean(name, _OPTIONS)} "
                f"The options are {', '.join(_OPTIONS)}."
            )
        if isinstance(value, Mapping | list):  # not quoted: YAML's aliases can make it huge
            raise ConfigError(f"{label(name)} is a {type(value).__name__}. Give one value.")
    for option, second_of in _SECONDS.items():
        if as_flag(label(option), given.get(option)):
            if role not in second_of:
                raise ConfigError(f"{label(option)} is only for {', '.join(second_of)}. Drop it.")
            if (other := found.seconds.setdefault(second_of[role], role)) != role:
                raise ConfigError(f"{label(option)} is also given for {other}. Keep one of them.")
    nccl: dict[str, int | str] = {
        name: as_count(label(name), given[name], 0, 2**31 - 1)
        for name in _NCCL_COUNTS
        if name in given
    }
    if "net_name" in given:
        nccl["net_name"] = str(given["net_name"])
    options = GroupOptions(
        checked_backend(str(given["backend"])) if "backend" in given else None,
        as_timeout(given["timeout"]).total_seconds() if "timeout" in given else None,
        as_flag(label("high_priority"), given.get("high_priority")),
        as_flag(label("sharp"), given.get("sharp")),
        tuple(nccl.items()),
    )
    if options != GroupOptions():
        found.by_role[role] = options
