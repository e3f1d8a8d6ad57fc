"""With this folder on PYTHONPATH, a process gets the simulated GPU when it imports torch."""

import importlib.machinery
import sys
from pathlib import Path


class AfterTorch:
    """An import hook, so that a process with no use for torch does not load it."""

    def find_spec(self, name, path=None, target=None):
        if name != "torch":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name)
        load = spec.loader.exec_module

        def load_and_install(module):
            load(module)
            importlib.import_module("tests.simulated_gpu.installing").install()

        spec.loader.exec_module = load_and_install
        return spec


sys.path.append(str(Path(__file__).parents[3]))
sys.meta_path.insert(0, AfterTorch())
