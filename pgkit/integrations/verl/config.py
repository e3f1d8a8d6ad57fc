"""The config that names the engine. A process that makes or unpickles one registers the engine."""

import dataclasses
from typing import Any

from verl.workers.config import McoreEngineConfig

import pgkit.upstream.megatron  # before verl's own engines import Megatron, with its warnings

# isort: split
import pgkit.integrations.verl.engine  # noqa: F401
from pgkit.arguments import as_weight_dtype


@dataclasses.dataclass
class EngineConfig(McoreEngineConfig):  # type: ignore[misc]
    """The settings of verl's Megatron engine, under the same names. `dtype` may also be fp32.

    Attributes:
        grad_offload: Many scripts set it. Gradients leave with the parameters, as in verl.
        job: What Hydra copies here from the rest of the job's config, which an engine never sees.
    """

    strategy: str = "pgkit"
    grad_offload: bool = False
    job: dict[str, Any] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        as_weight_dtype(self.dtype)
