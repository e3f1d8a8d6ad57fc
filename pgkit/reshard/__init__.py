"""Move a model's weights between layouts in memory, or estimate what that would cost."""

from typing import TYPE_CHECKING

from pgkit.errors import import_late
from pgkit.reshard.errors import ReshardError
from pgkit.reshard.estimate import RankCost, ReshardPlan, plan_reshard

if TYPE_CHECKING:
    from pgkit.reshard.resharder import Resharder

__all__ = ["RankCost", "ReshardError", "ReshardPlan", "Resharder", "plan_reshard"]

if not TYPE_CHECKING:  # an estimate should not wait for torch and Megatron to load

    def __getattr__(name: str) -> object:
        if name != "Resharder":
            raise AttributeError(f"module 'pgkit.reshard' has no attribute {name!r}")
        return import_late("pgkit.reshard.resharder", name)


def __dir__() -> list[str]:
    return __all__
