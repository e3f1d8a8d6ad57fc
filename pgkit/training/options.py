"""The keywords that a step and `compute_log_probs` share."""

import math
from typing import Literal, Self, get_args

import attrs
from torch import Tensor

from pgkit.arguments import as_flag, number_spelled, require_functions
from pgkit.errors import ConfigError, did_you_mean
from pgkit.protocols import LossFn, OutputFn

Reduction = Literal["token_mean", "sequence_mean", "sum"]
_REDUCTIONS = get_args(Reduction)


def head_values(output: Tensor, _labels: Tensor) -> Tensor:
    """A head's outputs are the values, without their last axis if it has one label."""
    return output.squeeze(-1)


@attrs.frozen
class StepOptions:
    loss_fn: LossFn | None = None
    output_fn: OutputFn | None = None
    temperature: float = 1.0
    entropy: bool = False
    routing: bool = False
    reduction: Reduction = "token_mean"
    trains: bool = True

    def checked(self) -> Self:
        """The same, with each value in its own type."""
        require_functions(loss_fn=self.loss_fn, output_fn=self.output_fn)
        if self.reduction not in _REDUCTIONS:
            hint = did_you_mean(self.reduction, _REDUCTIONS)
            raise ConfigError(
                f"reduction={self.reduction!r} is unknown.{hint} Give one of {_REDUCTIONS}."
            )
        temperature = 1.0 if self.temperature is None else number_spelled(self.temperature)
        if not 0 < temperature < math.inf:
            raise ConfigError(
                f"temperature={self.temperature!r} cannot be used. Give a number above 0, or put "
                "a tensor in each microbatch under 'temperature'."
            )
        entropy, routing = as_flag("entropy", self.entropy), as_flag("routing", self.routing)
        if self.output_fn and (entropy or temperature != 1):
            name = "entropy=True" if entropy else f"{temperature=}"
            raise ConfigError(
                f"{name} applies to log-probabilities, and output_fn replaces those. "
                "Leave one of them out."
            )
        return attrs.evolve(self, temperature=temperature, entropy=entropy, routing=routing)

    def for_a_head(self) -> Self:
        if self.entropy or self.temperature != 1:
            name = "entropy=True" if self.entropy else f"temperature={self.temperature}"
            raise ConfigError(f"{name} needs a language model, and this has a head. Leave it out.")
        return attrs.evolve(self, output_fn=self.output_fn or head_values)

    @property
    def shared(self) -> tuple[object, ...]:
        """What all members must agree on."""
        return self.entropy, self.routing, self.reduction
