"""Stand-ins for Transformer Engine and Apex, for a fresh process in which Megatron imports them.

Every name can be imported, and calling it fails, as a CUDA kernel does on CPU tensors.
"""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

ENGINE = ("transformer_engine", "transformer_engine_torch")
APEX = ("apex", "amp_C", "fused_weight_gradient_mlp_cuda")
CUDA_ONLY = "takes CUDA tensors only"


def write(folder, packages):
    """Make `packages` importable from `folder`."""
    for name in packages:
        (folder / f"{name}.py").write_text(f"import {__name__}\n{__name__}.become(__name__)\n")


def become(name):
    sys.modules[name] = _Package(name)
    sys.meta_path.insert(0, _Submodules(name))


class _Kernel(type):
    """A class, since Megatron derives from some names and passes others to `isinstance`."""

    def __call__(cls, *args, **kwargs):
        if cls.__name__.endswith("Quantizer"):  # only settings; 0.20 makes one at import
            return cls
        raise RuntimeError(f"{cls.__name__} {CUDA_ONLY}")

    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return _Kernel(f"{cls.__name__}.{name}", (), {})


class _Package(ModuleType):
    __version__ = "2.21.0"

    def __init__(self, name):
        super().__init__(name)
        self.__path__, self.__spec__ = [], ModuleSpec(name, None, is_package=True)

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        if name == "pytorch":
            __import__(f"{self.__name__}.{name}")
        return vars(self).setdefault(name, _Kernel(name, (), {}))


class _Submodules:
    def __init__(self, package):
        self._prefix = f"{package}."

    def find_spec(self, name, path, target=None):
        return ModuleSpec(name, self, is_package=True) if name.startswith(self._prefix) else None

    def create_module(self, spec):
        return _Package(spec.name)

    def exec_module(self, module):
        pass
