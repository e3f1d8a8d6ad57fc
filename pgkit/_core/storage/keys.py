"""The keys that the format gives a meaning of its own."""

OWN_PREFIX = "pgkit."


def item_key(name: str) -> str:
    """Megatron expects every object's key to end in its offset and shape."""
    return f"{name}/shard_0_1"


OPTIMIZER_ITEM = item_key("pgkit.optimizer")
SCHEDULER_ITEM = item_key("pgkit.scheduler")
SPLIT_ITEM = item_key("pgkit.split")  # there if a parameter was split as its marks say
REVISION_ITEM = item_key("pgkit.revision")  # the first release and Megatron have none
MARK_ITEM = item_key("pgkit.record")  # tells a lost pgkit.json from Megatron's own checkpoint
