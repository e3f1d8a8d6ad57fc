"""All that pgkit changes in Megatron, or knows of its private parts and its versions.

Importing this imports Megatron quietly, on any supported torch. Each feature does so first.
"""

from importlib import import_module

import torch

from pgkit.upstream.bindings import Change
from pgkit.upstream.collector import one_collection
from pgkit.upstream.megatron import quiet
from pgkit.upstream.patches import Scope, patch


@patch("glue", Scope.CALL, adds=("torch.jit:script",))
def lend_jit_script() -> list[Change]:
    """Lends torch 2.16 a `jit.script` while Megatron is imported, which reads it before 0.21."""
    return [] if hasattr(torch.jit, "script") else [(torch.jit, {"script": None})]


with one_collection(), quiet.while_importing(), lend_jit_script():
    import_module("megatron.core.optimizer")
    import_module("megatron.core.models.gpt.gpt_layer_specs")
