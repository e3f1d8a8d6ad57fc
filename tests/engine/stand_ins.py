"""Stand-ins for Transformer Engine and Apex, for a fresh process in which Megatron imports them.

Every name can be imported, and calling it fails, as a CUDA kernel does on CPU tensors. Only the
layers can be built. They have the parameters and the extra state of the real ones, and do not run.
"""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

import torch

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
        if name == "transformer_engine.pytorch":
            vars(self).update({layer.__name__: layer for layer in _LAYERS})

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


class _Layer(torch.nn.Module):
    fp8 = fp8_calibration = primary_weights_in_fp8 = False

    def __init__(self, params_dtype=torch.float32, **settings):
        super().__init__()
        self.fp8_meta, self._dtype = {"fp8_checkpoint": False}, params_dtype
        self.parallel_mode, self.tp_size = settings.get("parallel_mode"), settings.get("tp_size", 1)
        self.use_bias = settings.get("bias", False)

    def forward(self, *args, **kwargs):
        raise RuntimeError(f"{type(self).__name__} {CUDA_ONLY}")

    def init_fp8_metadata(self, num_gemms):
        pass

    def get_extra_state(self):
        return torch.empty(0, dtype=torch.uint8)

    def set_extra_state(self, state):
        assert state is None or not state.numel()

    def _add(self, name, value, *shape):
        setattr(self, name, torch.nn.Parameter(torch.full(shape, value, dtype=self._dtype)))

    def _add_linear(self, columns, rows, suffix=""):
        rows //= self.tp_size if self.parallel_mode == "column" else 1
        columns //= self.tp_size if self.parallel_mode == "row" else 1
        self._add(f"weight{suffix}", torch.nan, rows, columns)
        if self.use_bias:
            self._add(f"bias{suffix}", 0.0, rows)
        else:
            setattr(self, f"bias{suffix}", torch.empty(0))


class Linear(_Layer):
    def __init__(self, in_features, out_features, **settings):
        super().__init__(**settings)
        self._add_linear(in_features, out_features)


class LayerNormLinear(_Layer):
    def __init__(self, in_features, out_features, normalization, **settings):
        super().__init__(**settings)
        self._add("layer_norm_weight", 1.0, in_features)
        if normalization == "LayerNorm":
            self._add("layer_norm_bias", 0.0, in_features)
        self._add_linear(in_features, out_features)


class GroupedLinear(_Layer):
    single_grouped_weight = single_grouped_bias = False

    def __init__(self, num_gemms, in_features, out_features, **settings):
        super().__init__(**settings)
        self.num_gemms = num_gemms
        for expert in range(num_gemms):
            self._add_linear(in_features, out_features, expert)


class RMSNorm(_Layer):
    def __init__(self, normalized_shape=None, hidden_size=None, **settings):
        super().__init__(**settings)
        self._add("weight", 1.0, normalized_shape or hidden_size)


class LayerNorm(RMSNorm):
    def __init__(self, **settings):
        super().__init__(**settings)
        self._add("bias", 0.0, len(self.weight))


class DotProductAttention(_Layer):
    def __init__(self, cp_comm_type="p2p", **settings):
        super().__init__()
        self.cp_comm_type = cp_comm_type

    def set_context_parallel_group(self, cp_group, cp_global_ranks, cp_stream, cp_comm_type="p2p"):
        self.cp_comm_type = cp_comm_type


_LAYERS = (Linear, LayerNormLinear, GroupedLinear, RMSNorm, LayerNorm, DotProductAttention)
