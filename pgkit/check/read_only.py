"""Where there can be no overlay, have the kernel refuse this process's and its children's writes.

Linux does so through Landlock, which needs no privilege, and macOS through its own sandbox.
"""

import ctypes
import errno
import json
import os
import socket
import struct
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pgkit.check.overlay import libc

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_NO_NEW_PRIVILEGES = 38
_WRITE_FILE, _REMOVE_AND_MAKE, _MOVE, _TRUNCATE = 0b10, 0b1_1111_1111_0000, 1 << 13, 1 << 14
_CONNECT = 0b10
_SHARED_MEMORY = Path("/dev/shm")
_CHANGES = (
    "os.chmod", "os.chown", "os.utime", "os.truncate", "os.setxattr", "os.removexattr", "os.mkdir",
    "os.rename", "shutil.rmtree",
)  # fmt: skip


def forbid_writes(writable: Sequence[Path]) -> None:
    if sys.platform == "darwin":
        _forbid_on_macos(writable)
    else:
        _forbid_on_linux(writable)


def _forbid_on_macos(writable: Sequence[Path]) -> None:
    paths = (json.dumps(str(path), ensure_ascii=False) for path in ("/dev", *writable))
    profile = f"""
        (version 1) (allow default)
        (deny file-write*) (allow file-write* {" ".join(f"(subpath {path})" for path in paths)})
        (deny network-outbound (remote ip)) (allow network-outbound (remote ip "localhost:*"))
    """
    libc("sandbox_init", profile.encode(), ctypes.c_uint64(0), ctypes.byref(ctypes.c_char_p()))


def _forbid_on_linux(writable: Sequence[Path]) -> None:
    version = libc("syscall", _CREATE_RULESET, None, ctypes.c_size_t(0), 1)
    to_files = _WRITE_FILE | _TRUNCATE * (version >= 3)
    rights = to_files | _REMOVE_AND_MAKE | _MOVE * (version >= 2)
    handled = struct.pack("QQ", rights, _CONNECT * (version >= 4))
    rules = libc("syscall", _CREATE_RULESET, handled, ctypes.c_size_t(len(handled)), 0)
    allowed = dict.fromkeys((*writable, _SHARED_MEMORY), rights)
    for path, granted in (allowed | {Path("/dev"): to_files, Path("/proc"): to_files}).items():
        descriptor = os.open(path, os.O_RDONLY)
        libc("syscall", _ADD_RULE, rules, 1, struct.pack("=Qi", granted, descriptor), 0)
        os.close(descriptor)
    if version >= 4:  # ranks listen on ports that the system picks, and servers on others
        first, last = map(int, Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split())
        call = ctypes.CDLL(None).syscall
        for port in range(first, last + 1):
            call(_ADD_RULE, rules, 2, struct.pack("QQ", _CONNECT, port), 0)
    libc("prctl", _NO_NEW_PRIVILEGES, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    libc("syscall", _RESTRICT_SELF, rules, 0)
    os.close(rules)


def guard_python(writable: Sequence[Path]) -> None:
    """Refuse what the kernel lets through: a file's attributes, files in shared memory, and any
    connection. torch makes its own connections without Python's sockets."""

    def refuse(path: Any) -> None:
        place = Path(os.path.realpath(os.fsdecode(path)))
        is_pythons = place.parent == _SHARED_MEMORY and place.name.startswith("pym-")
        if not (is_pythons or any(map(place.is_relative_to, writable))):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(place))

    def hook(event: str, args: tuple[Any, ...]) -> None:
        if event in ("socket.connect", "socket.sendto"):
            if args[0].family != socket.AF_UNIX:
                raise OSError(errno.ENETUNREACH, os.strerror(errno.ENETUNREACH))
        elif event in ("open", "os.remove") and not isinstance(args[0], int):
            writes = event != "open" or args[2] & (os.O_WRONLY | os.O_RDWR)
            if writes and _SHARED_MEMORY in Path(os.fsdecode(args[0])).absolute().parents:
                refuse(args[0])
        elif event in _CHANGES and not isinstance(args[0], int):
            refuse(args[0])

    sys.addaudithook(hook)
