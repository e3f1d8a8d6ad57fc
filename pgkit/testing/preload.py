"""Imported once by the forkserver, so that no rank pays for these imports."""

import atexit
import gc
import os
import warnings
from importlib import import_module

from pgkit.upstream.collector import one_collection

os.environ["CUDA_VISIBLE_DEVICES"] = ""  # CUDA does not survive a fork

with one_collection(), warnings.catch_warnings():
    warnings.simplefilter("ignore")  # Megatron warns at length that Transformer Engine is absent
    for module in ("pgkit.training", "pgkit.checkpoint", "pgkit.testing.rank"):
        import_module(module)
    for each in import_module("pgkit.upstream.patches").PATCHES.values():
        _ = each.missing  # this imports the modules of its targets
    # Megatron 0.21 imports more of itself for its first config.
    import_module("megatron.core.transformer").TransformerConfig(
        num_layers=1, hidden_size=8, num_attention_heads=1
    )

gc.freeze()  # or each rank's collector would touch, and so copy, every page
atexit.register(gc.unfreeze)  # or triton reports its frozen objects as leaks
