"""What `torchrun` starts."""

import os
import pickle
import signal
import sys
from pathlib import Path

from tests.recovery.faults import survive

if __name__ == "__main__":
    directory = Path(sys.argv[1])
    scenario = pickle.loads((directory / "scenario").read_bytes())
    # A survivor may recover before torchrun ends it. Hold it: the restart is under test.
    outcome = survive(scenario, directory, after_recovery=signal.pause)
    (directory / f"outcome-{os.environ['RANK']}").write_bytes(pickle.dumps(outcome))
