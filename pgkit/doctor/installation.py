"""What is installed, and whether it works together. It runs where Megatron cannot be imported."""

import platform
import sys
import warnings
from collections.abc import Iterator, Mapping
from importlib import import_module, metadata
from importlib.util import find_spec

import attrs
from packaging.version import InvalidVersion, parse

from pgkit.arguments import Json
from pgkit.doctor.lanes import LANES, SUPPORTED, Version

_FORMAT_VERSION = 1  # of the report
_LONGEST_ERROR = 400
# Each package's name in the report, its module, and the distributions that may provide it.
_PACKAGES = (
    ("torch", "torch", ("torch",)),
    ("megatron-core", "megatron.core", ("megatron-core",)),
    ("pgkit", None, ("megatron-pgkit",)),
    ("transformers", "transformers", ("transformers",)),
    ("transformer-engine", "transformer_engine", ("transformer-engine",)),
    ("apex", "apex", ("apex",)),
    ("triton", "triton", ("triton", "pytorch-triton")),
)
# Between them they import all that pgkit needs of Megatron and of torch's private parts.
_COMPAT = (
    "pgkit.upstream.megatron",
    "pgkit.emulation.cpu",
    "pgkit.upstream.megatron.fixes",
)


@attrs.frozen
class Installation:
    """`versions` has `None` for what is absent. pgkit cannot run if anything is `broken`."""

    versions: dict[str, str | None]
    broken: list[str]
    warnings: list[str]


def check_installation() -> Installation:
    """Import torch, Megatron and the libraries that Megatron picks up, and say what is wrong."""
    torch_error = _import_error("torch")
    engine_error = compat_error = apex_error = None
    if not torch_error:
        if _is_present("transformer_engine"):
            engine_error = _import_error("transformer_engine.pytorch")
        if _is_present("apex"):
            apex_error = _import_error("apex", "amp_C")
        compat_error = _import_error(*_COMPAT)
    versions = _versions(with_torch=not torch_error)

    broken, doubts = list(too_old(versions)), list(untested(versions))
    if torch_error:
        broken.append(f"torch cannot be imported. Install it again. ({described(torch_error)})")
    if engine_error:
        broken.append(
            f"transformer-engine {versions['transformer-engine']} is installed but cannot be "
            "imported. Install 'transformer-engine[pytorch]' for this torch and CUDA, or "
            f"uninstall it. ({described(engine_error)})"
        )
    if compat_error and repr(compat_error) != repr(engine_error):
        broken.append(_megatron_fails(versions["megatron-core"], compat_error))
    if not (torch_error or compat_error):
        for message, essential in _missing_targets(versions["megatron-core"]):
            (broken if essential else doubts).append(message)
    if apex_error:
        # Megatron takes Apex's optimizer only for a GPU, and only without Transformer Engine.
        used = versions["nccl"] and not versions["transformer-engine"]
        (broken if used else doubts).append(
            f"apex {versions['apex']} is installed without its CUDA extensions, so Megatron "
            f"cannot use it on a GPU. Build them, or uninstall it. ({described(apex_error)})"
        )
    return Installation(versions, broken, doubts)


def too_old(versions: Mapping[str, str | None]) -> Iterator[str]:
    """Of the packages that all of pgkit needs."""
    for name in ("torch", "megatron-core"):
        if _is_older(versions, name):
            yield _upgrade(versions, name)


def untested(versions: Mapping[str, str | None]) -> Iterator[str]:
    """What may well work, though no lane of CI has run it."""
    if _is_older(versions, "transformers"):
        yield f"{_upgrade(versions, 'transformers')} Only pgkit.hf needs it."
    in_range = not any(too_old(versions))
    for name, (_, too_new) in SUPPORTED.items():
        if too_new and _numbers(versions[name]) >= too_new:
            in_range = False
            yield (
                f"{name} {versions[name]} is newer than pgkit supports, and is untested. "
                f"Install '{name}<{_spelled(too_new)}'."
            )
    torch, megatron = (_numbers(versions[name])[:2] for name in ("torch", "megatron-core"))
    ran_on = [lane.torch for lane in LANES if lane.megatron == megatron]
    if torch >= (2, 16) and () < megatron < (0, 21):
        yield (
            f"megatron-core {versions['megatron-core']} reads torch.jit.script, which torch "
            f"{versions['torch']} lacks, so it imports only after pgkit.training or another part "
            "of pgkit that uses it. Install 'megatron-core>=0.21' or 'torch<2.16'."
        )
    elif in_range and torch and ran_on and torch not in ran_on:
        yield (
            f"torch {versions['torch']} with megatron-core {versions['megatron-core']} is "
            f"supported but untested. pgkit's tests run megatron-core {_spelled(megatron)} on "
            f"torch {' and '.join(map(_spelled, ran_on))}."
        )
    for name in ("transformer-engine", "apex"):
        if versions[name]:
            yield (
                f"{name} {versions[name]} is untested on a GPU: pgkit's tests have only stand-ins "
                "for its kernels. A CPU collection does not use it."
            )


def described(error: BaseException) -> str:
    """One line, without torch's C++ stack."""
    words = " ".join(str(error).partition("\nException raised from")[0].split())
    return f"{type(error).__name__}: {words[:_LONGEST_ERROR]}"


def _megatron_fails(version: str | None, error: Exception) -> str:
    if version is None:
        return "megatron-core is not installed. Install it."
    absent = error.name if isinstance(error, ModuleNotFoundError) else None
    if absent and "." not in absent:  # from 0.18.2 it imports triton, and does not declare it
        return f"megatron-core {version} imports {absent}, which is not installed. Install it."
    return f"megatron-core {version} cannot be imported for pgkit. ({described(error)})"


def _missing_targets(version: str | None) -> list[tuple[str, bool]]:
    from pgkit.doctor.patches import missing_targets  # it needs torch

    try:
        with warnings.catch_warnings(action="ignore"):
            return list(missing_targets())
    except Exception as error:  # a feature imports a public name that is gone
        return [(_megatron_fails(version, error), True)]


def _import_error(*modules: str) -> Exception | None:
    try:
        with warnings.catch_warnings(action="ignore"):  # Megatron lists the libraries that it lacks
            for module in modules:
                import_module(module)
    except Exception as error:  # a missing CUDA library is an OSError, an empty package worse
        return error
    return None


def _is_present(module: str) -> bool:
    try:
        spec = find_spec(module)
    except (ImportError, ValueError):
        return sys.modules.get(module) is not None
    return spec is not None and spec.loader is not None  # a bare folder of that name has none


def _versions(*, with_torch: bool) -> dict[str, str | None]:
    versions: dict[str, str | None] = {"python": platform.python_version()}
    for name, module, distributions in _PACKAGES:
        # The imported module knows best: Megatron is often a checkout, which has no metadata.
        own = getattr(sys.modules.get(module or ""), "__version__", None)
        listed = (each.version for d in distributions for each in metadata.distributions(name=d))
        versions[name] = str(own) if isinstance(own, str) else next(listed, None)
        if versions[name] is None and module and _is_present(module):
            versions[name] = "unknown"
    versions |= {"cuda": None, "nccl": None}
    if with_torch:
        import torch

        versions["cuda"] = torch.version.cuda
        if torch.cuda.is_available() and torch.distributed.is_nccl_available():
            versions["nccl"] = _spelled(torch.cuda.nccl.version())
    return versions


def _is_older(versions: Mapping[str, str | None], name: str) -> bool:
    return () < _numbers(versions[name]) < SUPPORTED[name][0]


def _upgrade(versions: Mapping[str, str | None], name: str) -> str:
    oldest = _spelled(SUPPORTED[name][0])
    return f"{name} {versions[name]} is older than pgkit supports. Install '{name}>={oldest}'."


def _numbers(version: str | None) -> Version:
    """Without a suffix such as NVIDIA's "a0+gitabc". Empty if the version is not known."""
    try:
        return parse(version or "").release
    except InvalidVersion:
        return ()


def _spelled(version: Version) -> str:
    return ".".join(map(str, version))


def new_report(installation: Installation, backend: str | None) -> Json:
    return {
        "version": _FORMAT_VERSION,
        "ok": False,
        "layout": None,
        "backend": backend,
        "versions": installation.versions,
        "hosts": {},
        "roles": {},
        "warnings": list(installation.warnings),
        "problems": [],
    }


def local_report(installation: Installation, backend: str | None) -> Json:
    """For a process that is no rank, or cannot reach the others."""
    broken = [{"kind": "broken", "ranks": [], "message": what} for what in installation.broken]
    return new_report(installation, backend) | {"problems": broken}
