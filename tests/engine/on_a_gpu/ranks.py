"""What the four ranks do. Transformer Engine is importable, and the collections are on GPUs."""

import contextlib
import functools
import sys
from unittest import mock

import pytest
import torch
from megatron.core import utils
from megatron.core.models.gpt import GPTModel
from packaging.version import Version

from pgkit import ConfigError, Layout, ProcessGroupCollection, checkpoint, hf, training
from pgkit.emulation.engine.attention import DotProductAttention
from pgkit.reshard import Resharder
from pgkit.training.model_settings import parts_of
from pgkit.upstream.megatron.wrappers import inner_optimizers
from tests.hf import oracle, tiny
from tests.models import MOE, own_share, tiny_config
from tests.simulated_gpu.records import attention_kernels

create = functools.partial(ProcessGroupCollection.create, timeout=120)
load = functools.partial(hf.from_pretrained, progress=False)
DEFAULTS = ("moe_grouped_gemm", "moe_permute_fusion", "apply_rope_fusion", "bias_activation_fusion")
ADAMW = oracle.ADAMW | {"max_grad_norm": oracle.MAX_NORM}
LOCAL = {"transformer_impl": "local"}
# The simulated GPU cannot run newer Megatron's own Triton kernels, which have forms in torch.
for _name, _module in list(sys.modules.items()):
    if _name.startswith("megatron.core.fusions.") and hasattr(_module, "HAVE_TRITON"):
        _module.HAVE_TRITON = False


def described(model):
    chunk = training.unwrap_model(model[0])
    cores = (
        getattr(layer.self_attention, "core_attention", None) for layer in chunk.decoder.layers
    )
    return {
        "parts": parts_of(chunk),
        "on": {name for name in DEFAULTS if getattr(chunk.config, name)},
        "exchanges": [getattr(core, "cp_comm_type", None) for core in cores],
    }


def on_host(weights):
    return {name: weight.cpu() for name, weight in weights}


def backward(source, layout, dtype, circumstance=None):
    """A step's loss and gradients, under Hugging Face's names."""
    around = globals()[circumstance]() if circumstance else contextlib.nullcontext()
    with create(layout) as groups, around, attention_kernels() as kernels:
        whole = {"use_distributed_optimizer": False}
        model = load(source, groups=groups, dtype=dtype, ddp_config=whole)
        settings = {"optimizer": "sgd", "lr": 0.1, "clip_grad": 1e9}
        settings |= {"loss_scale": 128.0} if dtype == "fp16" else {}
        optimizer = training.get_optimizer(model, settings)
        step = training.train_step(model, optimizer, own_share(oracle.batch(0), groups))
        for parameter in (each for each in model[0].parameters() if each.requires_grad):
            parameter.data.copy_(parameter.main_grad)
        return described(model) | {
            "step": (step.loss, step.grad_norm),
            "gradients": on_host(hf.iter_weights(model)),
            "kernels": {kernel for _, kernel in kernels},
        }


def an_older_engine():
    return mock.patch.object(utils, "get_te_version", return_value=Version("2.17.1"))


def no_backend():
    error = ValueError("No dot product attention backend is available for the provided inputs.")
    return mock.patch.object(DotProductAttention, "forward", side_effect=error)


@contextlib.contextmanager
def only_the_unfused_backend():
    """The real library calls this child then. The one here would give wrong numbers."""
    stock = DotProductAttention.__init__

    def init(self, *args, **kwargs):
        stock(self, *args, **kwargs)
        self.unfused_attention = torch.nn.Flatten(-2)

    def forward(self, query, *args, **kwargs):
        return self.unfused_attention(query)

    with mock.patch.multiple(DotProductAttention, __init__=init, forward=forward):
        yield


def step(model, optimizer, groups, number):
    result = training.train_step(model, optimizer, own_share(oracle.batch(number), groups))
    return result.loss, result.grad_norm


def crossing(source, folder):
    """Three steps: on the engine's layers, on torch's and on the engine's, on two layouts."""
    first, second = Layout(4, tp=2, ep=2, expt_tp=1), Layout(4, pp=2, ep=2)
    steps, kinds, optimizers = [], [], set()
    for number, (layout, fields) in enumerate(((first, {}), (second, LOCAL), (first, {}))):
        with create(layout) as groups:
            model = load(source, groups=groups, megatron_config=fields)
            optimizer = training.get_optimizer(model, ADAMW)
            if number:
                assert checkpoint.load_checkpoint(folder, model, optimizer).optimizer_restored
            training.offload_megatron_param_and_grad(model, offload_grad=True)
            training.offload_megatron_optimizer(optimizer)
            assert all(parameter.is_cpu for parameter in model[0].parameters())
            training.load_megatron_param_and_grad(model, groups.device, load_grad=True)
            training.load_megatron_optimizer(optimizer)
            steps.append(step(model, optimizer, groups, number))
            checkpoint.save_checkpoint(folder, number, model, optimizer)
            kinds.append(described(model))
            optimizers |= {type(each.optimizer).__name__ for each in inner_optimizers(optimizer)}
            if number == 2:
                hf.save_pretrained(model, folder / "export", progress=False)
                assert_moves_to_torchs_layers(model, source, second)
    return steps, kinds, optimizers


def assert_moves_to_torchs_layers(model, source, layout):
    with create(layout) as groups:
        target = load(source, groups=groups, megatron_config=LOCAL, wrap_with_ddp=False)
        with Resharder(model, target) as resharder:
            resharder.run()
        tiny.assert_same_bits(*(on_host(hf.iter_weights(each)) for each in (target, model)))


def with_lora(source, adapter, target):
    with create(Layout(4, tp=2, ep=2, expt_tp=1)) as groups:
        model = load(source, groups=groups, lora=adapter)
        optimizer = training.get_optimizer(model, ADAMW)
        steps = [step(model, optimizer, groups, number) for number in range(3)]
        hf.save_pretrained(model, target, merge_lora=True, progress=False)
        return steps, described(model)


def with_prediction(source):
    """transformers has no prediction layers, so torch's layers are the oracle."""
    found = []
    with create(Layout(4, tp=2, ep=2)) as groups:
        for fields in ({}, LOCAL):
            model = load(source, groups=groups, megatron_config=fields | {"mtp_num_layers": 1})
            optimizer = training.get_optimizer(model, ADAMW)
            parts = parts_of(training.unwrap_model(model[0]).mtp)
            found.append((step(model, optimizer, groups, 0), parts))
    return found


def own_configs():
    """One seed gives both kinds of layers one model, and a config of the user's own is kept."""
    settings = MOE | {"num_layers": 2, "moe_layer_freq": [0, 1], "moe_grouped_gemm": False}

    def build(groups, layers, **more):
        groups.rng.seed(7)
        config = tiny_config(groups.layout, **settings | more)
        spec = training.gpt_layer_spec(config, groups=groups, layers=layers)
        return training.get_model(
            lambda **chunk: GPTModel(config, spec, tiny.VOCAB + 1, 64, **chunk), groups=groups
        )

    with create(Layout(4, tp=2, ep=2)) as groups:
        with mock.patch("logging.Logger.warning") as warning:
            models = [build(groups, None), build(groups, "torch")]
        models.append(build(groups, "transformer_engine", moe_grouped_gemm=True))
        values = [training.compute_log_probs(each, oracle.batch(0))[0].cpu() for each in models]
        return values, [described(each) for each in models], str(warning.call_args_list)


def refusals():
    with create(Layout(cp=4)) as groups:
        config = tiny_config(groups.layout, kv_channels=8)
        with pytest.raises(ConfigError, match="no attention for context_parallel_size=4 and fp32"):
            training.gpt_layer_spec(config, groups=groups, layers="transformer_engine")
        config.apply_rope_fusion, spec = True, training.gpt_layer_spec(config, groups=groups)
        with (
            mock.patch.object(utils, "get_te_version", return_value=Version("1.11")),
            pytest.raises(ConfigError, match=r"apply_rope_fusion needs .* 1\.12 or later"),
        ):
            training.get_model(lambda **c: GPTModel(config, spec, 64, 64, **c), groups=groups)
    with create(Layout(4), backend="gloo") as groups:
        config = training.convert_config(tiny.config_of("mixtral"), groups=groups)
        assert not any(getattr(config, name) for name in DEFAULTS)
        with pytest.raises(ConfigError, match="needs a GPU, and the collection is on cpu"):
            training.gpt_layer_spec(config, groups=groups, layers="transformer_engine")
    return True
