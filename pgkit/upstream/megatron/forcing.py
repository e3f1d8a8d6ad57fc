"""The settings that `pgkit check` forces on a program, so that two runs of it can be compared."""

import argparse
import functools
import inspect
import os
import re
import sys
import sysconfig
from collections.abc import Collection, Mapping
from types import ModuleType
from typing import Any

import torch
import yaml

from pgkit.layout import Layout
from pgkit.upstream.bindings import Bindings, Change
from pgkit.upstream.megatron.language_models import CLASSES, of_hybrid
from pgkit.upstream.megatron.padding import PaddedVocab
from pgkit.upstream.patches import Scope, find, patch, wrapping

_NARROW = (torch.bfloat16, torch.float16)
_CONFIGS = (
    ".model_parallel_config:ModelParallelConfig",
    ".optimizer:OptimizerConfig",
    ".distributed:DistributedDataParallelConfig",
    "argparse:Namespace",
)


def _set_to(value: object, names: str) -> dict[str, object]:
    return dict.fromkeys(names.split(), value)


EXACT = (
    _set_to(0.0, "hidden_dropout attention_dropout")
    | _set_to(None, "fp8 fp4 loss_scale moe_input_jitter_eps")
    | _set_to(
        False,
        """bf16 fp16 fp8_param fp8_param_gather fp4_param fp4_param_gather enable_autocast
        fp16_lm_cross_entropy grad_reduce_in_bf16 moe_router_force_load_balancing
        use_precision_aware_optimizer optimizer_cpu_offload""",
    )
)
UNSPLIT = (
    _set_to(
        1,
        """tensor_model_parallel_size pipeline_model_parallel_size context_parallel_size
        expert_model_parallel_size expert_tensor_parallel_size
        num_distributed_optimizer_instances expert_num_distributed_optimizer_instances
        tensor_parallel_num_weight_shards expert_tensor_parallel_num_weight_shards""",
    )
    | _set_to(
        None,
        """virtual_pipeline_model_parallel_size num_layers_per_virtual_pipeline_stage
        num_virtual_stages_per_pipeline_rank pipeline_model_parallel_layout
        num_layers_in_first_pipeline_stage num_layers_in_last_pipeline_stage
        decoder_first_pipeline_num_layers decoder_last_pipeline_num_layers
        hierarchical_context_parallel_sizes""",
    )
    | _set_to(
        False,
        """sequence_parallel tp_comm_overlap distribute_saved_activations overlap_p2p_comm
        overlap_p2p_comm_warmup_flush defer_embedding_wgrad_compute
        account_for_embedding_in_pipeline_split account_for_loss_in_pipeline_split
        overlap_moe_expert_parallel_comm overlap_param_gather_with_optimizer_step""",
    )
)
_PATTERNS = ("hybrid_layer_pattern", "hybrid_override_pattern")  # "|" ends a pipeline stage
_SIZE = re.compile(
    r"(tp|pp|cp|ep|etp|(tensor|pipeline|context|expert|expert_tensor)(_model)?_parallel(ism)?"
    r"|model_parallel)(_size|_degree)?",
    re.IGNORECASE,
)
_VIRTUAL_SIZE = re.compile("vpp(_size)?")
_OVERRIDE = re.compile(r"(?P<key>(.*[.+])?(?P<name>\w+))=(?P<value>\d+)")  # as Hydra's
_LIBRARIES = ("torch", "megatron", "pgkit", "transformer_engine")


def _is_split(name: object, value: object) -> bool:
    """Whether a program's own setting is a size above 1."""
    is_size = isinstance(name, str) and _SIZE.fullmatch(name) and isinstance(value, int | str)
    return bool(is_size) and str(value).isdecimal() and int(str(value)) > 1


@wrapping("glue", Scope.CALL, *(f"{config}.__setattr__" for config in _CONFIGS))
def forced_settings(stock: Any, forced: Mapping[str, object]) -> object:
    """Holds configs and parsed arguments to fp32 and no dropout under `pgkit check`, and in its
    reference to no model parallelism, whenever a program sets them."""

    def set_attribute(self: object, name: str, value: object) -> None:
        if isinstance(value, torch.dtype) and value in _NARROW:
            value = torch.float32
        stock(self, name, None if value is None else forced.get(name, value))

    return set_attribute


@patch(
    "glue",
    Scope.CALL,
    "torch.nn:Module._apply",
    "torch.nn.functional:dropout",
    "torch.nn.functional:scaled_dot_product_attention",
    "torch:Tensor.bfloat16",
    "torch:Tensor.half",
    "torch:autocast.__enter__",
    ".transformer.module:Float16Module.__init__",
)
def exact_arithmetic() -> list[Change]:
    """Keeps a program's own casts in fp32 under `pgkit check`, and turns its own dropout off."""
    wrapper = find(".transformer.module:Float16Module")
    apply, enter = find("torch.nn:Module._apply"), find("torch:autocast.__enter__")
    wrap, attend = wrapper.__init__, find("torch.nn.functional:scaled_dot_product_attention")

    def attend_to_all(*args: object, dropout_p: float = 0.0, **kwargs: object) -> object:
        return attend(*args[:4], *([0.0, *args[5:]] if args[4:] else []), **kwargs)

    def apply_in_fp32(self: torch.nn.Module, convert: Any, *args: Any, **kwargs: Any) -> object:
        def widened(tensor: torch.Tensor) -> object:
            converted = convert(tensor)
            return tensor.float() if converted.dtype in _NARROW else converted

        return apply(self, widened, *args, **kwargs)

    def enter_disabled(self: torch.autocast) -> object:
        self._enabled = False
        return enter(self)

    def wrap_in_fp32(self: object, config: object, module: torch.nn.Module) -> None:
        vars(config)["bf16"] = True  # or it refuses
        wrap(self, config, module)
        vars(config)["bf16"] = False

    return [
        (torch.nn.Module, {"_apply": apply_in_fp32}),
        (torch.nn.functional, {"dropout": lambda input, *args, **kwargs: input}),
        (torch.nn.functional, {"scaled_dot_product_attention": attend_to_all}),
        (torch.Tensor, {"bfloat16": torch.Tensor.float, "half": torch.Tensor.float}),
        (torch.autocast, {"__enter__": enter_disabled}),
        (wrapper, {"__init__": wrap_in_fp32}),
    ]


@patch(
    "glue",
    Scope.CALL,
    ".hyper_comm_grid:HyperCommGrid.__init__",
    "argparse:ArgumentParser.parse_known_args",
)
def replicas_alone(world_size: int) -> list[Change]:
    """Gives every rank of `pgkit check`'s reference to DP: in a grid, in a `Layout`, and so in
    `initialize_model_parallel`, and in a program's own flags such as `--tp`."""
    grid = find(".hyper_comm_grid:HyperCommGrid")
    make_grid, make_layout = grid.__init__, Layout.__init__
    parse = argparse.ArgumentParser.parse_known_args

    def flat_grid(self: object, shape: object, dim_names: list[str], *args: Any, **kw: Any) -> None:
        data = next((name for name in dim_names if re.search("dp|data", name)), None)
        make_grid(self, [world_size if n == data else 1 for n in dim_names], dim_names, *args, **kw)

    def flat_layout(self: Layout, *args: object, **settings: object) -> None:
        make_layout(self, world_size)

    def parse_unsplit(self: argparse.ArgumentParser, *args: Any, **kwargs: Any) -> object:
        parsed, rest = parse(self, *args, **kwargs)
        for name, value in vars(parsed).items():
            if _is_split(name, value):
                vars(parsed)[name] = type(value)(1)
            elif _VIRTUAL_SIZE.fullmatch(name) and type(value) is int and value > 1:
                vars(parsed)[name] = 1 if self.get_default(name) else self.get_default(name)
            elif name in _PATTERNS and isinstance(value, str):
                vars(parsed)[name] = value.replace("|", "")
            elif name == "cp_comm_type" and isinstance(value, list):
                vars(parsed)[name] = ["p2p"]
        return parsed, rest

    flat_layout.__kwdefaults__ = make_layout.__kwdefaults__  # a layout reads its defaults there
    return [
        (grid, {"__init__": flat_grid}),
        (Layout, {"__init__": flat_layout}),
        (argparse.ArgumentParser, {"parse_known_args": parse_unsplit}),
    ]


@patch(
    "glue",
    Scope.CALL,
    "os:_Environ.__getitem__",
    "os:_Environ.get",
    "sys:argv",
    "yaml.constructor:SafeConstructor.construct_mapping",
)
def own_sizes_of_one() -> list[Change]:
    """Has the reference of `pgkit check` read 1 for a size such as `tp_size`, from the
    environment, from YAML and from `key=value` arguments."""
    variables, constructor = type(os.environ), yaml.constructor.SafeConstructor
    construct = constructor.construct_mapping

    def reading(stock: Any) -> object:
        def read(self: object, key: str, *args: object, **kwargs: object) -> object:
            value = stock(self, key, *args, **kwargs)
            return type(value)(1) if _is_split(key, value) else value

        return read

    def construct_unsplit(self: Any, *args: Any, **kwargs: Any) -> object:
        mapping = construct(self, *args, **kwargs)
        if str(getattr(self, "name", "")).endswith("run_config.yaml"):  # a checkpoint's layout
            return mapping
        return mapping | {key: 1 for key, value in mapping.items() if _is_split(key, value)}

    def unsplit(word: str) -> str:
        found = _OVERRIDE.fullmatch(word)
        return f"{found['key']}=1" if found and _is_split(found["name"], found["value"]) else word

    return [
        (variables, {name: reading(getattr(variables, name)) for name in ("__getitem__", "get")}),
        (sys, {"argv": list(map(unsplit, sys.argv))}),
        (constructor, {"construct_mapping": construct_unsplit}),
    ]


@patch("glue", Scope.CALL, "torch:__class__")
def own_dtypes_of_32_bits() -> list[Change]:
    """Makes `torch.bfloat16` and `torch.float16` mean fp32 in a program's own code under
    `pgkit check`, wherever it casts or makes a tensor."""
    standard_library = sysconfig.get_path("stdlib")

    def widened(name: str) -> property:
        def read(module: ModuleType) -> object:
            caller = sys._getframe(1)
            package = str(caller.f_globals.get("__name__")).partition(".")[0]
            file = caller.f_code.co_filename
            is_installed = "-packages" in file or file.startswith(standard_library)
            return vars(module)[name] if is_installed or package in _LIBRARIES else torch.float32

        return property(read)

    names = {name: widened(name) for name in ("bfloat16", "float16", "half")}
    return [(torch, {"__class__": type("module", (type(torch),), names)})]


@patch("glue", Scope.CALL, ".models.gpt:GPTModel.__init__", where_present=of_hybrid("__init__"))
def same_model_on_one_stage(vocabularies: Collection[int], masked: bool) -> list[Change]:
    """Builds the model of `pgkit check`'s reference with the first run's padded vocabulary, and
    without the pipeline stages in a hybrid's pattern."""

    def forcing(stock: Any) -> object:
        @functools.wraps(stock)
        def init(*args: object, **kwargs: object) -> None:
            call = inspect.signature(stock).bind(*args, **kwargs)
            given = call.arguments
            if size := given.get("vocab_size"):
                padded = min((each for each in vocabularies if each >= size), default=size)
                real = getattr(size, "unpadded", size)
                given["vocab_size"] = PaddedVocab.of(padded, real) if masked else padded
            given |= {name: given[name].replace("|", "") for name in _PATTERNS if given.get(name)}
            stock(*call.args, **call.kwargs)

        return init

    return [(kind, {"__init__": forcing(kind.__init__)}) for kind in CLASSES]


def for_the_first_run() -> Bindings:
    return forced_settings(EXACT) + exact_arithmetic() + own_dtypes_of_32_bits()


def for_the_reference(world_size: int, vocabularies: Collection[int], *, masked: bool) -> Bindings:
    """`masked` says whether the first run hid the rows that pad its vocabulary."""
    unsplit = replicas_alone(world_size) + same_model_on_one_stage(vocabularies, masked)
    exact = exact_arithmetic() + own_dtypes_of_32_bits()
    return forced_settings(EXACT | UNSPLIT) + exact + unsplit + own_sizes_of_one()
