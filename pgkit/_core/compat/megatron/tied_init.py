"""Build the stages of a model with tied embeddings without one waiting for another."""

from typing import Any

import torch.distributed as dist
from megatron.core.models.gpt import GPTModel

from pgkit._core.compat.bindings import Bindings


def stages_built_apart() -> Bindings:
    """`GPTModel.__init__` all-reduces a tied weight, so it waits for a stage that was refused.

    This is for `get_model`, which draws the same weight on both stages afterwards.
    """
    stock = GPTModel.setup_embeddings_and_output_layer

    def setup(self: Any) -> None:
        redrawn = self.config.perform_initialization
        with Bindings((dist, {"all_reduce": lambda *args, **kwargs: None} if redrawn else {})):
            stock(self)

    return Bindings((GPTModel, {"setup_embeddings_and_output_layer": setup}))
