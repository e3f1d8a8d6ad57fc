"""The report of `pgkit doctor`, before any rank has met another. It needs no torch."""

from typing import Any

from pgkit._doctor.installation import Installation

_FORMAT_VERSION = 1


def new_report(installation: Installation, backend: str | None) -> dict[str, Any]:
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


def local_report(installation: Installation, backend: str | None) -> dict[str, Any]:
    """For a process that is no rank, or cannot reach the others."""
    broken = [{"kind": "broken", "ranks": [], "message": what} for what in installation.broken]
    return new_report(installation, backend) | {"problems": broken}
