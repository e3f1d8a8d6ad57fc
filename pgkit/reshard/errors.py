"""What goes wrong with resharding."""

from pgkit.errors import PgkitError


class ReshardError(PgkitError, ValueError):
    """The source cannot fill the target. Every rank raises it, before any weight is written."""
