"""Imported first by the forkserver, so that Megatron is imported while the devices are visible."""

import warnings
from importlib import import_module

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # Megatron warns at length that Transformer Engine is absent
    import_module("pgkit.training")
