"""What goes wrong with Hugging Face files, and how all members hear of it."""

from pgkit.collections import ProcessGroupCollection
from pgkit.collections.collection import members_of
from pgkit.collections.collective import Collective
from pgkit.errors import PgkitError


class PretrainedError(PgkitError, OSError):
    """A model's files cannot be fetched, read or written, or do not hold what its config says."""


def collective_of(groups: ProcessGroupCollection) -> Collective:
    return Collective(members_of(groups), PretrainedError, PgkitError)
