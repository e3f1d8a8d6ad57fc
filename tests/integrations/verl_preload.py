"""Imported once by the forkserver, so that no rank of verl's tests pays for any of this.

It begins as one of verl's workers does, and notes what each stage has brought.
"""

import gc
import os
import pickle
import sys
from importlib import import_module
from pathlib import Path

gc.disable()  # what is imported stays
os.environ["CUDA_VISIBLE_DEVICES"] = ""  # CUDA does not survive a fork

import_module("verl")
WITH_VERL = list(sys.modules)
config = pickle.loads(bytes.fromhex(os.environ["PICKLED_ENGINE_CONFIG"]))
registry = import_module("verl.workers.engine").EngineRegistry
ENGINES_MODULE = registry.get_engine_cls("value_model", config.strategy).__module__

for module in ("pgkit.testing.preload", "tests.checkpoint.stock_runs", "tests.hf.tiny_vision"):
    import_module(module)
in_verl = import_module("tests.integrations.in_verl")
# Hydra's and OmegaConf's parsers are slow until they have seen each kind of text.
in_verl.omega_conf_to_dataclass(in_verl.ppo_config(Path("/"), []).actor_rollout_ref.actor)

gc.freeze()  # an offload looks through all objects that are not frozen
gc.enable()
