"""Keep a checked program from the user's files and from the network.

Where Linux allows it, the ranks share an overlay: they can write anywhere and read it back, and it
is all dropped afterwards. Elsewhere the kernel refuses every write outside a scratch folder, so a
program that must write cannot be compared. With neither, nothing is run.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from pgkit.check import overlay, read_only, trackers
from pgkit.errors import PgkitError
from pgkit.runner import folder as run_folder

_VARIABLE = "PGKIT_SANDBOX"
_CACHES = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "MPLCONFIGDIR")
_NO_NETWORK = ("Network is unreachable", "Connection refused", "name resolution", "offline")
_NO_WRITE = ("Permission denied", "not permitted", "Read-only file", "cannot be opened")
_for_the_process: list[object] = []


class SandboxError(PgkitError, RuntimeError):
    """This machine has no way to keep a program from the user's files."""


@dataclass(frozen=True)
class Sandbox:
    """`environment` is for ranks that then call `enter`."""

    environment: dict[str, str]
    has_overlay: bool

    def refused(self, error: str) -> str | None:
        """What to add to a failed rank's `error`, if the sandbox may have caused it."""
        if any(words in error for words in _NO_NETWORK):
            return "A checked program has no network. Download what it needs first."
        if not any(words in error for words in (*_NO_WRITE, "Value too large")):
            return None
        why = "that place" if self.has_overlay else "this machine, which has no Linux namespaces,"
        return (
            f"A checked program may not change your files, and {why} allows no scratch copy of "
            "them. Turn off its saving and logging, or have it write under $TMPDIR."
        )


@contextlib.contextmanager
def sandboxed(folder: Path, *, writable: Sequence[Path] = ()) -> Iterator[Sandbox]:
    """One run's sandbox. Its changes go under `folder`, except in the folders that are `writable`.

    Raises:
        SandboxError: The machine can neither redirect writes nor refuse them.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory("", "", folder))).resolve()
        paths = [str(path.resolve()) for path in writable]
        holder = stack.enter_context(_overlay_held(scratch, paths))
        if not holder:  # a short name, since a data loader's sockets go there
            temporary = stack.enter_context(tempfile.TemporaryDirectory("", "pgkit-", "/tmp"))
            paths.insert(0, os.path.realpath(temporary))
        terms = {"holder": holder, "scratch": str(scratch), "writable": paths}
        environment = trackers.OFFLINE | {_VARIABLE: json.dumps(terms), "HF_HUB_OFFLINE": "1"}
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        environment |= dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), loopback)
        # A trial, which also keeps the error from showing as the program's.
        trial = [sys.executable, "-c", f"import {__name__} as s; s.confine()"]
        outside = {name: value for name, value in os.environ.items() if name != run_folder.VARIABLE}
        tried = subprocess.run(trial, env=outside | environment, capture_output=True, text=True)
        if tried.returncode:
            raise SandboxError(
                "The program was not run, since this machine cannot keep it from your files "
                f"({tried.stderr.strip().rpartition(os.linesep)[2]}). That takes macOS, or Linux "
                "with user namespaces or Landlock. In Docker, add --privileged."
            )
        yield Sandbox(environment, bool(holder))


@contextlib.contextmanager
def _overlay_held(scratch: Path, writable: Sequence[str]) -> Iterator[int | None]:
    """The process that holds the overlay, if this machine can make one."""
    command = [sys.executable, "-m", overlay.__name__, str(scratch), *writable]
    pipe, nowhere = subprocess.PIPE, subprocess.DEVNULL
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=nowhere) as holder:
        assert holder.stdout is not None
        yield holder.pid if holder.stdout.readline() == b"ready\n" else None


def enter() -> None:
    """Put this rank in its sandbox. Call it first: a process with threads cannot join one."""
    has_own_network = confine()
    trackers.replace_trackers()
    uses_agent = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    if has_own_network and uses_agent and os.environ["RANK"] == "0":
        from torch.distributed import TCPStore

        # torchrun's store is outside that network.
        host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        _for_the_process.append(TCPStore(host, port, None, True, wait_for_workers=False))


def confine() -> bool:
    """Confine this process and its future children. It returns whether they have an overlay."""
    terms = json.loads(os.environ[_VARIABLE])
    scratch, words = Path(terms["scratch"]), os.environ.get(run_folder.VARIABLE)
    of_the_run = [Path(words).resolve()] if words else []
    real = scratch.stat()
    if terms["holder"]:
        overlay.join(terms["holder"], scratch, of_the_run)
        is_confined = not (scratch.exists() and os.path.samestat(real, scratch.stat()))
    else:
        writable = [*map(Path, terms["writable"]), *of_the_run]
        read_only.forbid_writes(writable)
        is_confined = True
        with contextlib.suppress(PermissionError), open(scratch / "trial.txt", "w"):
            is_confined = False
        read_only.guard_python(writable)
        tempfile.tempdir = os.environ["TMPDIR"] = str(writable[0])
        os.environ.update({name: str(writable[0] / name.lower()) for name in _CACHES})
    if not is_confined:
        raise SandboxError("The sandbox did not take effect.")
    return bool(terms["holder"])
