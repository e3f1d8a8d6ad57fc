"""What pgkit asks of Megatron's objects, for type checkers. Megatron ships no types of its own."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

Model = torch.nn.Module | Sequence[torch.nn.Module]
OutputFn = Callable[[Tensor, Tensor], Tensor]
LossFn = Callable[[Tensor, Mapping[str, Any]], Tensor]
Chunk = Any
Optimizer = Any
Config = Any
