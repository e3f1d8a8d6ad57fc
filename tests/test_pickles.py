"""Classes that a user may have pickled keep the import path that pgkit 0.1 gave them."""

import subprocess
import sys

import pytest

RELEASED = {
    "pgkit._errors": "ConfigError GlobalReadError GroupError LayoutError "
    "MissingExtraError MissingGroupError PgkitError",
    "pgkit.checkpoint._background": "SaveHandle",
    "pgkit.checkpoint._errors": "CheckpointError NoCheckpointError",
    "pgkit.checkpoint._load": "LoadResult",
    "pgkit.hf._together": "PretrainedError",
    "pgkit.layout._layout": "Coords Layout",
    "pgkit.mcore.attention": "TorchAttention",
    "pgkit.mcore.audit": "GlobalRead",
    "pgkit.mcore.padding": "PaddedVocab",
    "pgkit.recovery._errors": "EvictedError RankLostError RecoveryError StoreLostError",
    "pgkit.recovery._run": "Recovery",
    "pgkit.recovery._trainer": "ResilientTrainer",
    "pgkit.reshard._errors": "ReshardError",
    "pgkit.reshard._paper": "RankCost ReshardPlan",
    "pgkit.reshard._resharder": "Resharder",
    "pgkit.testing._launch": "RankError RankTimeoutError",
    "pgkit.training._hooks": "HookHandle",
    "pgkit.training._step": "StepResult",
    "pgkit.training._timers": "FakeTimers",
    "pgkit.witness._audit": "Audit StageAudit",
    "pgkit.witness._witness": "Witness",
}
LOAD = """
import pickle, sys
for path in sys.argv[1:]:
    module, name = path.split(":")
    kind = pickle.loads(f"c{module}\\n{name}\\n.".encode())
    assert (kind.__module__, kind.__name__) == (module, name), path
    assert pickle.loads(pickle.dumps(kind)) is kind, path
"""


@pytest.mark.parametrize("first", ["pgkit.mcore", "pgkit.hf"])
def test_a_fresh_process_finds_each_class_where_a_released_pickle_names_it(first):
    modules = sorted(RELEASED, key=lambda module: not module.startswith(first))
    paths = [f"{module}:{name}" for module in modules for name in RELEASED[module].split()]
    subprocess.run([sys.executable, "-c", LOAD, *paths], check=True, timeout=200)
