"""All that pgkit changes in Megatron, or knows of its private parts and its versions.

Importing this imports Megatron quietly, on any supported torch. Each feature does so first.
"""

from importlib import import_module

import torch

from pgkit.upstream.bindings import Bindings
from pgkit.upstream.megatron import quiet

# Before 0.21 Megatron reads this name, and never calls it. torch 2.16 removed it.
_lent = {} if hasattr(torch.jit, "script") else {"script": None}

with quiet.while_importing(), Bindings((torch.jit, _lent)):
    import_module("megatron.core.optimizer")
    import_module("megatron.core.models.gpt.gpt_layer_specs")
