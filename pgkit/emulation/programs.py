"""What Megatron's own training programs need beside a CPU collection's patches."""

import contextlib
import copy
import functools
import importlib.machinery
import importlib.util
import io
from collections.abc import Callable
from multiprocessing import spawn
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NoReturn
from unittest.mock import Mock

import megatron.core
import torch
from megatron.core.extensions import transformer_engine as engine
from megatron.core.tensor_parallel import layers
from megatron.core.transformer import TransformerConfig, spec_utils
from packaging.version import Version

from pgkit.emulation.engine.on_demand import supply_on_demand
from pgkit.errors import ConfigError
from pgkit.upstream.bindings import Change, diverted, original_of
from pgkit.upstream.patches import Feature, Scope, find, patch, under, wrapping

_NOT_INSTALLED = (
    "{} needs Transformer Engine, which is not installed. Install it, or use Megatron's local "
    "layers, as with --transformer-impl local."
)
_IMPORTED_EARLY = (
    "{} needs Transformer Engine, and was imported before replace_mpu() supplied that. Import it, "
    "and make its spec, inside the block, or start the program with `pgkit run`."
)


@patch("glue", Scope.REPLACE_MPU, ".datasets.utils:compile_helpers", needed_by=Feature())
def built_dataset_helpers() -> list[Change]:
    """Skips `compile_helpers` in a wheel, which has them built and no Makefile. It would exit."""
    dataset_utils = find(".datasets.utils")
    has_makefile = Path(dataset_utils.__file__).with_name("Makefile").exists()
    if has_makefile or not importlib.util.find_spec("megatron.core.datasets.helpers_cpp"):
        return []
    return [diverted(dataset_utils.compile_helpers, lambda: None)]


@patch("glue", Scope.REPLACE_MPU, ".transformer.spec_utils:build_module", needed_by=Feature())
def naming_missing_layers(supplied: bool) -> list[Change]:
    """Raises an error that names Transformer Engine for the mocks that stand for its classes, which
    would fail obscurely."""
    mocks = {value: name for name, value in vars(engine).items() if isinstance(value, Mock)}
    stock = original_of(spec_utils.build_module)

    def refuse(mock: Mock, /, *args: object, **kwargs: object) -> NoReturn:
        raise ConfigError((_IMPORTED_EARLY if supplied else _NOT_INSTALLED).format(mocks[mock]))

    def build_module(spec_or_module: object, *args: object, **kwargs: object) -> object:
        is_spec = isinstance(spec_or_module, spec_utils.ModuleSpec)
        layer = vars(spec_or_module)["module"] if is_spec else spec_or_module
        if isinstance(layer, Mock) and layer in mocks:
            refuse(layer)
        return stock(spec_or_module, *args, **kwargs)

    calls = [(mock, {"_mock_side_effect": functools.partial(refuse, mock)}) for mock in mocks]
    return [*calls, diverted(spec_utils.build_module, build_module)] if mocks else []


@patch(
    "glue",
    Scope.REPLACE_MPU,
    *under("torch:", "UntypedStorage.__reduce__", "TypedStorage.__reduce__"),
    uses=("torch.storage:_load_from_bytes",),
    since=(0, 17),
    needed_by=Feature(),
)
def pickled_tensors() -> list[Change]:
    """Pickles a tensor's elements in torch's zip format. Megatron has `pickle` read them with
    `weights_only`, which on torch 2.16 fails for the older format, and with it every save."""
    if torch.__version__ < "2.16.dev0":
        return []

    def reduce(storage: object) -> object:
        torch.save(storage, stream := io.BytesIO())
        return find("torch.storage:_load_from_bytes"), (stream.getvalue(),)

    return [(kind, {"__reduce__": reduce}) for kind in (torch.UntypedStorage, torch.TypedStorage)]


class _Call:
    """The process that unpickles it makes the call."""

    def __init__(self, function: Callable[..., object], *args: object) -> None:
        self._call = function, args

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        return self._call


@wrapping("emulation", Scope.NO_GPU, "multiprocessing.spawn:get_preparation_data")
def spawned_processes(stock: Any, before_the_script: Callable[[], None] | None = None) -> object:
    """Supplies Transformer Engine to a process that `multiprocessing` starts. Under `pgkit run`,
    one that imports the script again enters `replace_mpu()` first, as the rank did."""

    def get_preparation_data(name: str) -> dict[str, object]:
        data: dict[str, object] = stock(name)
        if name == "ignore":  # a forkserver, which takes no calls and may import the script
            data.pop("init_main_from_path", None)
        module = str(data.get("init_main_from_name", "__main__")).rpartition(".")[2]
        imports_script = "init_main_from_path" in data or module != "__main__"
        start = before_the_script if before_the_script and imports_script else supply_on_demand
        # The path comes first, since it says where pgkit and Megatron are.
        return data | {
            "pgkit": [_Call(spawn.prepare, {"sys_path": data["sys_path"]}), _Call(start)]
        }

    return get_preparation_data


def shadowing_megatron() -> str | None:
    """Another `megatron.core` that `sys.path` has come to prefer since this one was imported."""
    found = importlib.machinery.PathFinder.find_spec("megatron.core", list(megatron.__path__))
    origin = found and found.origin
    return origin if origin and not Path(origin).samefile(megatron.core.__file__) else None


def _add_weight_gradient(inputs: torch.Tensor, grads: torch.Tensor, total: torch.Tensor) -> None:
    rows = (each.reshape(-1, each.size(-1)).to(total.dtype) for each in (grads, inputs))
    total.addmm_(next(rows).t(), next(rows))


@patch(
    "emulation",
    Scope.NO_GPU,
    ".models.backends:WrappedTorchNorm.__new__",
    ".tensor_parallel.layers:_grad_accum_fusion_available",
    adds=(".tensor_parallel.layers:fused_weight_gradient_mlp_cuda",),
    where_present=("megatron.legacy.fused_kernels:load",),
    needed_by=Feature(),
)
def kernels_that_are_on_by_default() -> list[Change]:
    """Takes torch's operations for Apex's kernels that Megatron's command line turns on by default,
    and skips the compiler of its legacy kernels."""
    norm = find(".models.backends:WrappedTorchNorm")
    build_norm = norm.__new__

    def plain_norm(cls: type, config: TransformerConfig, *args: object, **kwargs: object) -> object:
        config = copy.copy(config)
        config.persist_layer_norm = config.memory_efficient_layer_norm = False
        return build_norm(cls, config, *args, **kwargs)

    kernels = SimpleNamespace(
        wgrad_gemm_accum_fp32=_add_weight_gradient, wgrad_gemm_accum_fp16=_add_weight_gradient
    )
    changes: list[Change] = [
        (norm, {"__new__": staticmethod(plain_norm)}),
        (layers, {"_grad_accum_fusion_available": True, "fused_weight_gradient_mlp_cuda": kernels}),
    ]
    with contextlib.suppress(ImportError):  # only an older checkout has it, and it calls nvcc
        changes.append((find("megatron.legacy.fused_kernels"), {"load": lambda args: None}))
    return changes


@wrapping("emulation", Scope.NO_GPU, ".utils:_fa_version", needed_by=Feature())
def no_flash_attention(stock: object) -> object:
    """Has Megatron find FlashAttention too old for everything, where asking would raise."""
    return Version("0")
