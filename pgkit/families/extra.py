"""Import a package of the `hf` extra."""

from importlib import import_module
from typing import Any

from pgkit.errors import MissingExtraError


def extra(module: str) -> Any:
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise  # it is installed, and something that it imports is not
        raise MissingExtraError(
            f"{module} is not installed. Install pgkit's hf extra, megatron-pgkit[hf], or run: "
            "pip install transformers safetensors"
        ) from error
