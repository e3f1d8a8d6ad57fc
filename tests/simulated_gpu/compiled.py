"""Compiles the C++ in native/ on first use, and loads it."""

import ctypes
import functools
import hashlib
import os
import subprocess
import sys
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

import torch
from filelock import FileLock

SOURCES = Path(__file__).with_name("native")
CACHE = Path(sys.prefix, "var", "simulated_gpu")
FLAGS = ["-std=c++20", "-O1", "-shared", "-fPIC"]

WaitListener = ctypes.CFUNCTYPE(None, c_char_p)
_SIGNATURES = {
    "install": (None, []),
    "count_devices": (c_int, []),
    "get_device": (c_int, []),
    "set_device": (None, [c_int]),
    "make_context": (None, [c_int]),
    "context_exists": (c_bool, [c_int]),
    "bytes_allocated": (c_int64, [c_int]),
    "bytes_at_peak": (c_int64, [c_int]),
    "reset_peak": (None, [c_int]),
    "pin": (None, [c_void_p, c_size_t]),
    "unpin": (None, [c_void_p]),
    "resize_storage": (c_bool, [c_void_p, c_size_t]),
    "listen_to_waits": (None, [WaitListener]),
    "record_event": (c_int64, []),
    "has_reached": (c_bool, [c_int, c_int64]),
    "advance_to": (None, [c_int, c_int64]),
    "release_tensors": (None, [c_int64, c_int64]),
}


@functools.cache
def native():
    """The calls at the end of native/library.cpp."""
    library = ctypes.CDLL(str(_built()))
    for name, (result, arguments) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


def _built():
    sources = b"".join(path.read_bytes() for path in sorted(SOURCES.iterdir()))
    digest = hashlib.sha256(sources + repr(FLAGS).encode()).hexdigest()[:16]
    path = CACHE / f"{torch.__version__}-{digest}.so"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            if not path.exists():
                _compile(unfinished := path.with_suffix(".part"))
                unfinished.rename(path)
    return path


def _compile(target):
    home = Path(torch.__file__).parent
    compiler = os.environ.get("CXX", "c++")
    command = [compiler, *FLAGS, "-isystem", home / "include", SOURCES / "library.cpp"]
    command += [f"-L{home / 'lib'}", f"-Wl,-rpath,{home / 'lib'}", "-lc10", "-ltorch_cpu"]
    try:
        subprocess.run([*command, "-o", target], check=True)
    except FileNotFoundError:
        raise RuntimeError(
            f"The simulated GPU needs a C++20 compiler, and there is no {compiler!r}. "
            "Install g++, or name another in CXX."
        ) from None
