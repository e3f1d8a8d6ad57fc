"""What pgkit asks of one kind of torch optimizer."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor

from pgkit.errors import ConfigError

Group = dict[str, Any]
Zeros = Callable[[Tensor], Tensor]  # like that tensor, wherever the optimizer's state is kept


class StateKind:
    """Where a torch optimizer keeps its state. It is made anew for each use.

    `stepped` is one of the tensors in the optimizer's `param_groups`, and `group` is its group.
    """

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer

    @classmethod
    def describes(cls, optimizer: object) -> bool:
        raise NotImplementedError

    def moments(self, stepped: Tensor, group: Group, zeros: Zeros) -> dict[str, Tensor]:
        """By their names in a checkpoint, to read or write in place. If the optimizer has not
        stepped, this makes all the state that its first step would start from."""
        raise ConfigError(
            f"pgkit cannot map the state of {type(self.optimizer).__name__}. Use Adam, SGD or "
            "Megatron's Muon, or leave the optimizer out."
        )

    def own_master(self, stepped: Tensor) -> Tensor | None:
        """The master weight that the optimizer itself keeps for `stepped`, if it has made one."""
        return None

    def first_step_differs(self, stepped: Tensor, group: Group) -> bool:
        """Whether a first step from what `moments` makes may differ from one with no state."""
        return False

    def step_count(self, stepped: Tensor, group: Group) -> Tensor | int:
        count: Tensor | int = self.optimizer.state.get(stepped, {}).get(
            "step", group.get("step", 0)
        )
        return count

    def set_step_counts(self, group: Group, count: int, counts: Mapping[Tensor, int]) -> None:
        """`count` is the whole group's, and `counts` has those of its tensors that get one."""

    def written(self) -> None:
        """Bring its copies up to date, after weights, masters, moments or settings were written."""

    def zeroed(self, stepped: Tensor, names: Iterable[str], zeros: Zeros) -> dict[str, Tensor]:
        """These entries of the state of `stepped`. Those that it lacks are made."""
        state = self.optimizer.state[stepped]
        found = {name: zeros(stepped) if state.get(name) is None else state[name] for name in names}
        state.update(found)
        return found
