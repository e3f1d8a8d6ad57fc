"""Hand a trainer's weights to processes outside its world. A receiver needs only torch."""

from typing import TYPE_CHECKING

from pgkit.errors import import_late
from pgkit.rollout.receiver import WeightReceiver

if TYPE_CHECKING:
    from pgkit.rollout.sender import WeightSender

__all__ = ["WeightReceiver", "WeightSender"]

if not TYPE_CHECKING:  # a receiver's environment may have no Megatron

    def __getattr__(name: str) -> object:
        if name != "WeightSender":
            raise AttributeError(f"module 'pgkit.rollout' has no attribute {name!r}")
        return import_late("pgkit.rollout.sender", name)


def __dir__() -> list[str]:
    return __all__
