"""Objects to bytes, and back through an allow-list."""

import argparse
import collections
import datetime
import io
import pathlib
import pickle
import pkgutil
import signal
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.distributed.checkpoint import Metadata, SavePlan

from pgkit.checkpoint.storage.errors import CheckpointError
from pgkit.checkpoint.storage.own_classes import add_new_fields, own_classes_in, safe_globals_for
from pgkit.errors import ConfigError, listed
from pgkit.upstream.megatron.dist_checkpoint import METADATA_GLOBALS

_PATHS = (pathlib.PosixPath, pathlib.PurePosixPath)
_ARRAY_MAKERS: tuple[Any, ...] = (np.empty(0).__reduce__()[0], np.float64().__reduce__()[0])

# Python 3.13 and NumPy 2 moved these, and a checkpoint outlives the versions that wrote it.
_MOVED = {
    (module, known.__name__): known
    for modules, moved in (
        (("pathlib", "pathlib._local"), _PATHS),
        (("numpy.core.multiarray", "numpy._core.multiarray"), _ARRAY_MAKERS),
    )
    for module in modules
    for known in moved
}

# Data that `torch.load(weights_only=True)` does not take by itself.
_PLAIN_DATA: tuple[Any, ...] = (
    *((known, ".".join(name)) for name, known in _MOVED.items()),
    *(bytes, frozenset, np.ndarray, np.dtype),
    *(datetime.date, datetime.datetime, datetime.timedelta, datetime.timezone),
    *{type(np.dtype(code)) for code in "?bBhHiIlLqQefdFDSU"},
)

_IN_METADATA = {
    (known.__module__, known.__qualname__): known
    for known in (*METADATA_GLOBALS, collections.OrderedDict)
}
_IN_METADATA |= {name: known for name, known in _MOVED.items() if known in _PATHS}
_IN_METADATA |= {("torch", k): v for k, v in vars(torch).items() if isinstance(v, torch.dtype)}
# Megatron 0.15 and earlier listed their own subclass, which only adds a field.
_IN_METADATA["megatron.core.dist_checkpointing.strategies.torch", "MCoreSavePlan"] = SavePlan

_UNREAD = ("megatron.", "torch.optim.", "transformer_engine.", "apex.", "pgkit.emulation.")


class UnreadSetting:
    """Stands for a class among stock Megatron's settings, such as an enum, and runs no code."""

    def __init__(self, *values: object) -> None:
        self.values = values


def encode(value: object) -> bytes:
    stream = io.BytesIO()
    torch.save(value, stream)
    return stream.getvalue()


def encode_loadable(value: object, what: str) -> bytes:
    """Refuse now what no `allow=` could load later: torch's unpickler builds only some things."""
    data = encode(value)
    names = []
    try:
        names = sorted(torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(data)))
        decode(data, what, [pkgutil.resolve_name(name) for name in names])
    except Exception as error:  # an object's own __setstate__ may raise anything
        raise ConfigError(
            f"{what} could be saved but never loaded, as torch.load(weights_only=True) cannot "
            f"rebuild it. It holds {listed(names) or 'an unusual value'}. Use lists and dicts."
        ) from error
    return data


def decode(data: bytes, what: str, allow: Sequence[Any] = ()) -> Any:
    # On exit torch forgets what it was given, even if the user had allowed it for good.
    already = torch.serialization.get_safe_globals()
    classes = own_classes_in(data)
    own = safe_globals_for(classes, allows_getattr=getattr in (*already, *allow))
    widened = [known for known in (*_PLAIN_DATA, *own, *allow) if known not in already]
    with torch.serialization.safe_globals(widened):
        try:
            value = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            names = sorted(torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(data)))
            raise CheckpointError(
                f"{what} holds {listed(names) or 'a type'}, which is not on the allow-list, as "
                "it could run code. If you trust the checkpoint, pass the classes as allow=[...]."
            ) from error
    add_new_fields(value, classes)
    return value


def decode_settings(data: bytes, what: str, allow: Sequence[Any] = ()) -> Any:
    """Read stock Megatron's settings, without looking up the classes that they name.

    Its script's arguments have enums that differ by version, and the offloading optimizer's
    parameter groups have the classes of its two optimizers.
    """
    names = set(torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(data)))
    names -= {f"{known.__module__}.{known.__qualname__}" for known in allow}
    unread = [(UnreadSetting, name) for name in names if name.startswith(_UNREAD)]
    return decode(data, what, [*allow, *unread, argparse.Namespace, signal.Signals])


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> object:
        if (module, name) not in _IN_METADATA:
            raise pickle.UnpicklingError(f"{module}.{name} is not on the allow-list")
        return _IN_METADATA[module, name]


def decode_metadata(data: bytes) -> Metadata:
    metadata = _MetadataUnpickler(io.BytesIO(data)).load()
    if not isinstance(metadata, Metadata):
        raise pickle.UnpicklingError(f"it holds a {type(metadata).__name__}")
    return metadata
