"""What goes wrong with Hugging Face files, and how all members hear of it."""

from importlib import import_module
from typing import Any

from pgkit.collections import ProcessGroupCollection
from pgkit.collections.collection import members_of
from pgkit.collections.collective import Collective
from pgkit.errors import MissingExtraError, PgkitError


class PretrainedError(PgkitError, OSError):
    """A model's files cannot be fetched, read or written, or do not hold what its config says."""


def collective_of(groups: ProcessGroupCollection) -> Collective:
    return Collective(members_of(groups), PretrainedError, PgkitError)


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
