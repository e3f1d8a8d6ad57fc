"""The keys that the format gives a meaning of its own."""

import re
from collections.abc import Container

ALIAS_PREFIX = "optimizer.state.param."  # the distributed optimizer's name for master weights
EXTRA_PREFIX = "pgkit.extra."
OWN_PREFIX = "pgkit."
WITNESS_KEYS = {
    name: f"witness.v1.{name}" for name in ("head", "tail", "steps", "reached", "allocated")
}
_OPTIMIZER_KEY = re.compile(
    r"(?:chained_\d+\.)*optimizer\.(?:state\.\w+\.(.+)|distributed\.dp_group_idx_.+)"
)


def is_optimizer_key(key: str, stored: Container[str]) -> bool:
    """Whether it is the state of a `stored` weight, or part of Megatron's own flat form."""
    found = _OPTIMIZER_KEY.fullmatch(key)
    return found is not None and (found[1] is None or found[1] in stored)


def item_key(name: str) -> str:
    """Megatron expects every object's key to end in its offset and shape."""
    return f"{name}/shard_0_1"


OPTIMIZER_ITEM = item_key("pgkit.optimizer")
SCHEDULER_ITEM = item_key("pgkit.scheduler")
SPLIT_ITEM = item_key("pgkit.split")  # there if a parameter was split as its marks say
REVISION_ITEM = item_key("pgkit.revision")  # the first release and Megatron have none
MARK_ITEM = item_key("pgkit.record")  # tells a lost pgkit.json from Megatron's own checkpoint
LORA_ITEM = item_key("pgkit.lora")  # what scales the adapters, if there are any
ORIGIN_ITEM = item_key("pgkit.origin")  # the Hugging Face model that the weights are of
VOCABULARY_ITEM = item_key("pgkit.vocabulary")  # the real rows of each tensor that may be padded
LEFT_OUT_ITEM = item_key("pgkit.left_out")  # a sketch of each frozen weight that is not stored
PARTS_ITEM = item_key("pgkit.parts")  # each part's layout, if the model has several
ADAPTER_ITEM = item_key("pgkit.adapter_only")  # there if frozen parameters were left out
