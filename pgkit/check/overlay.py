"""On Linux, a view of the whole file system whose changes go to a scratch folder, and no network.

`python -m pgkit.check.overlay FOLDER WRITABLE...` makes the view in namespaces of its own, prints
a line, and holds them until its input ends. Each rank then joins them. Whatever is not mounted
here is absent from the view, so a step that fails exposes nothing.
"""

import contextlib
import ctypes
import errno
import fcntl
import itertools
import os
import re
import shutil
import socket
import struct
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

_NEW_MOUNTS, _NEW_USER, _NEW_NETWORK = 0x20000, 0x10000000, 0x40000000
_READ_ONLY, _REMOUNT, _BIND, _RECURSIVE, _PRIVATE = 1, 32, 1 << 12, 1 << 14, 1 << 18
_LOCKED = 2 | 4 | 8  # nosuid, nodev and noexec, which a remount must repeat
_SET_FLAGS, _UP = 0x8914, 1
_OF_THE_KERNEL = (Path("/dev"), Path("/proc"), Path("/sys"))


def libc(name: str, *args: object) -> int:
    result: int = getattr(ctypes.CDLL(None, use_errno=True), name)(*args)
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")
    return result


def _mount(source: object, target: Path, kind: str = "", flags: int = 0, data: str = "") -> None:
    names = map(os.fsencode, (str(source), str(target), kind))
    libc("mount", *names, ctypes.c_ulong(flags), data.encode())


def _inside(root: Path, path: Path) -> Path:
    return root / path.relative_to("/")


class _View:
    def __init__(self, folder: Path, is_privileged: bool) -> None:
        self.root, self._layers = folder / "root", folder / "layers"
        # Only the real root may rename a folder of the lower layer.
        self._option = "redirect_dir=on" if is_privileged else "userxattr"
        self._numbers = itertools.count()
        lines = Path("/proc/self/mountinfo").read_bytes().splitlines()
        points = (
            re.sub(rb"\\(\d{3})", lambda code: bytes([int(code[1], 8)]), line.split()[4])
            for line in lines
        )
        self._mounts = {Path(os.fsdecode(point)) for point in points}
        for each in (self.root, self._layers, trial := folder / "trial"):
            each.mkdir()
        try:
            self.overlay(trial, trial)
        except OSError:  # the folder may itself be on an overlay, or on NFS
            _mount("tmpfs", self._layers, "tmpfs")
            self.overlay(trial, trial)

    def overlay(self, source: Path, target: Path) -> None:
        layer = self._layers / str(next(self._numbers))
        for name in ("upper", "work"):
            (layer / name).mkdir(parents=True)
        (layer / "upper").chmod(source.stat().st_mode | 0o700)
        (layer / "lower").symlink_to(source)  # since a path may have commas
        with contextlib.chdir(layer):
            options = f"lowerdir=lower,upperdir=upper,workdir=work,{self._option}"
            _mount("overlay", target, "overlay", data=options)

    def mirror(self, path: Path) -> None:
        """Show `path` in the view, where a file or folder of its name exists already."""
        target = _inside(self.root, path)
        below = {point for point in self._mounts if path in point.parents}
        if path in _OF_THE_KERNEL:
            return _mount(path, target, flags=_BIND | _RECURSIVE)
        try:
            self.overlay(path, target)
        except OSError:  # without privilege, no overlay may hide a mount
            if not (below and path.is_dir()):
                return self._show_read_only(path, target)
            children = self._imitate_entries(path, target)
        else:
            children = [point for point in below if below.isdisjoint(point.parents)]
        for child in children:
            self.mirror(child)
        return None

    def _imitate_entries(self, path: Path, target: Path) -> list[Path]:
        children = []
        with contextlib.suppress(PermissionError), os.scandir(path) as entries:
            for entry in entries:
                if entry.is_symlink():
                    (target / entry.name).symlink_to(os.readlink(entry))
                elif entry.is_dir() or entry.is_file():
                    (Path.mkdir if entry.is_dir() else Path.touch)(target / entry.name)
                    children.append(Path(entry))
        return children

    def _show_read_only(self, path: Path, target: Path) -> None:
        try:
            kept = os.statvfs(path).f_flag & _LOCKED
            _mount(path, target, flags=_BIND)
        except OSError:
            return
        _mount("", target, flags=_REMOUNT | _BIND | _READ_ONLY | kept)


def _unshare() -> bool:
    """Whether it took no user namespace."""
    with contextlib.suppress(PermissionError):
        return not libc("unshare", _NEW_MOUNTS | _NEW_NETWORK)
    user, group = os.geteuid(), os.getegid()
    libc("unshare", _NEW_USER | _NEW_MOUNTS | _NEW_NETWORK)
    maps = {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}
    for name, text in maps.items():
        Path("/proc/self", name).write_text(text)
    return False


def _build(folder: Path, writable: Sequence[Path]) -> None:
    is_privileged = _unshare()
    _mount("", Path("/"), flags=_PRIVATE | _RECURSIVE)  # or the mounts would show outside
    with socket.socket() as control:
        fcntl.ioctl(control, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    view = _View(folder, is_privileged)
    view.mirror(Path("/"))
    if (shared := Path("/dev/shm")).is_dir():
        view.overlay(shared, _inside(view.root, shared.resolve()))
    if not is_privileged:  # an overlay could not then write below a folder of another owner
        with contextlib.suppress(OSError):
            view.overlay(Path.cwd(), _inside(view.root, Path.cwd()))
    for path in writable:
        _mount(path, _inside(view.root, path), flags=_BIND)


def join(holder: int, folder: Path, writable: Sequence[Path]) -> None:
    """Move this process, which must have one thread, into the view of the process `holder`."""
    here = Path.cwd()
    is_privileged = os.path.samefile(f"/proc/{holder}/ns/user", "/proc/self/ns/user")
    for name in ("net", "mnt") if is_privileged else ("user", "net", "mnt"):
        with open(f"/proc/{holder}/ns/{name}") as namespace:
            libc("setns", namespace.fileno(), 0)
    for path in writable:
        _mount(path, _inside(folder / "root", path), flags=_BIND)
    os.chroot(folder / "root")
    os.chdir(here)
    for name in ("rename", "replace"):
        setattr(os, name, _or_by_copying(getattr(os, name)))


def _or_by_copying(rename: Callable[..., None]) -> Callable[..., None]:
    """The view may split one file system into several, and may be unable to rename a folder."""

    def move(src: Any, dst: Any, **options: Any) -> None:
        try:
            rename(src, dst, **options)
        except OSError as error:
            if error.errno != errno.EXDEV or options:
                raise
            if os.path.isdir(src) and not os.path.islink(src):
                with contextlib.suppress(FileNotFoundError):
                    os.rmdir(dst)
                shutil.copytree(src, dst, symlinks=True)
                shutil.rmtree(src)
            else:
                with contextlib.suppress(FileNotFoundError):
                    os.remove(dst)
                shutil.copy2(src, dst, follow_symlinks=False)
                os.remove(src)

    return move


if __name__ == "__main__":
    _build(Path(sys.argv[1]), [Path(word) for word in sys.argv[2:]])
    print("ready", flush=True)
    sys.stdin.read()
