"""One optimizer for all parts of a model."""

from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch
from megatron.core.optimizer import ChainedOptimizer, OptimizerConfig

from pgkit.errors import ConfigError
from pgkit.models.parts import LANGUAGE, Parts
from pgkit.training import configs
from pgkit.training.muon import MUON_NAMES
from pgkit.training.parts.feeding import has_work
from pgkit.training.parts.refusals import require_alike
from pgkit.training.parts.together import opening
from pgkit.upstream.megatron.optimizers import grad_scalers
from pgkit.upstream.megatron.wrappers import is_ddp

_MAKE = "make an optimizer"


class JointOptimizer(ChainedOptimizer):  # type: ignore[misc]
    """A chain of this rank's parts' optimizers, for schedulers, checkpoints and offloading.

    Attributes:
        by_part: A frozen encoder has none.
    """

    def __init__(self, by_part: Mapping[str, Any], config: OptimizerConfig) -> None:
        super().__init__([])  # Megatron would want them all to have one precision
        self.by_part, self.config = dict(by_part), config
        self.chained_optimizers = list(by_part.values())

    def state_dict(self) -> dict[str, object]:
        return {name: optimizer.state_dict() for name, optimizer in self.by_part.items()}

    def load_state_dict(self, state_dict: Mapping[str, object]) -> None:
        if not isinstance(state_dict, Mapping) or state_dict.keys() != self.by_part.keys():
            self.sharded_state_dict()
        for name, optimizer in self.by_part.items():
            optimizer.load_state_dict(state_dict[name])

    def sharded_state_dict(self, *args: object, **kwargs: object) -> NoReturn:
        raise ConfigError(
            "The optimizer of a MultimodalModel crosses between layouts only through "
            "pgkit.checkpoint. Save and load it with that."
        )

    def step(self, *args: object, **kwargs: object) -> NoReturn:
        raise ConfigError(
            "The parts of a MultimodalModel share a gradient norm, which only train_step and "
            "optimizer_step(model, optimizer) measure. Call one of them."
        )

    prepare_grads = step_with_ready_grads = get_grad_norm = clip_grad_norm = count_zeros = step


def joint_optimizer(
    model: Parts, given: object, groups: object, get_optimizer: Callable[..., Any]
) -> JointOptimizer:
    collective, by_part = opening(model), {}
    with collective.checking(_MAKE):
        model.require_own_groups(groups)
        config = configs.optimizer_config(given, torch.bfloat16, distributed=True)
        if config.optimizer in MUON_NAMES:
            raise ConfigError(
                f"optimizer={config.optimizer!r} cannot train a MultimodalModel. Use 'adam'."
            )
    require_alike(model)
    for part in model.parts.values():
        with collective.checking(_MAKE):
            if part.chunks and (part.name == LANGUAGE or has_work(part) or is_ddp(part.chunks[0])):
                by_part[part.name] = get_optimizer(part.chunks, given)
                if grad_scalers(by_part[part.name]):
                    raise ConfigError(
                        "The parts of a MultimodalModel cannot share a loss scale, as fp16 or "
                        "loss_scale needs. Train it in bf16 or fp32, with no loss_scale."
                    )
    return JointOptimizer(by_part, next((each.config for each in by_part.values()), config))
