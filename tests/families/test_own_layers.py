"""A family supplies its own modules, and a config finds them again wherever it goes."""

import copy
import pickle
from importlib import import_module
from pathlib import Path

import pytest
import torch
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec

from pgkit import ConfigError, Layout, ProcessGroupCollection, hf, training
from pgkit.checkpoint.storage.pickles import decode
from pgkit.families.built import own_layers_of
from pgkit.testing import run_ranks
from pgkit.upstream.megatron.converted import ConvertedConfig
from tests.hf import oracle, tiny

pytestmark = pytest.mark.newest


def train_and_export(folder):
    import_module("tests.families.exaone4")  # on the ranks alone, since it registers the family
    with ProcessGroupCollection.create(Layout(tp=2)) as groups:
        options = {"megatron_config": {"sequence_parallel": True}, "progress": False}
        model = hf.from_pretrained(folder / "source", groups=groups, **options)
        log_probs = training.compute_log_probs(model, oracle.batch(0))
        optimizer = training.get_optimizer(model, oracle.ADAMW | {"max_grad_norm": oracle.MAX_NORM})
        steps = [training.train_step(model, optimizer, oracle.batch(n)) for n in range(3)]
        hf.save_pretrained(model, folder / "target", progress=False)

        config = training.convert_config(folder / "source", groups=groups)
        for each in (copy.deepcopy(config), pickle.loads(pickle.dumps(config))):
            spec = training.gpt_layer_spec(each, groups=groups)
            assert [layer.module.__name__ for layer in spec.layer_specs] == ["PostNormLayer"] * 2
        with pytest.raises(ConfigError, match="lacks what this model's family adds"):
            training.gpt_layer_spec(config, groups=groups, layers="transformer_engine")

        def provide_stock(**chunk):
            spec = get_gpt_layer_local_spec(qk_layernorm=True, normalization="RMSNorm")
            return GPTModel(config, spec, **training.gpt_model_kwargs(folder / "source"), **chunk)

        with pytest.raises(ConfigError, match="what Megatron's own layers cannot"):
            training.get_model(provide_stock, groups=groups)
    return log_probs, [(step.loss, step.grad_norm) for step in steps]


def test_a_family_from_one_file_with_a_new_kind_of_layer_equals_transformers(tmp_path):
    import transformers

    fields = tiny.BASE | {"num_hidden_layers": 2, "attention_dropout": 0.0, "sliding_window": None}
    config = transformers.Exaone4Config(**fields, layer_types=["full_attention"] * 2)
    reference = transformers.Exaone4ForCausalLM(config).eval()
    generator = torch.Generator().manual_seed(0)
    for name, parameter in reference.named_parameters():
        parameter.data.normal_(float("norm" in name), 0.2, generator=generator)
    reference.save_pretrained(tmp_path / "source")

    ranks = run_ranks(train_and_export, 2, tmp_path)
    expected = oracle.log_probs(reference, 0), oracle.three_steps(reference)
    for found in ranks:
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-5)
    trained = tiny.stored(tmp_path / "target")
    torch.testing.assert_close(trained, dict(reference.state_dict()), atol=1e-4, rtol=0)


def test_the_origins_that_0_2_stored_lead_to_the_same_layers():
    """The file has `convert_config(...).origin` for three of `tiny`'s models, as 0.2 encoded it."""
    stored = Path(__file__).with_name("origins-0.2.pt").read_bytes()
    assert b"pgkit._core.additions\nLongRope" in stored
    sizes = {"num_layers": 1, "hidden_size": 8, "num_attention_heads": 2}
    gemma, phi, glm = (
        own_layers_of(copy.deepcopy(ConvertedConfig(**sizes, origin=origin)))
        for origin in decode(stored, "extra")
    )
    assert gemma.options == {"window_rotary_base": 20.0}
    assert (phi.own_rotary, phi.options["long_rope"].long) == (True, (1.5, 3.0, 7.0))
    assert (glm.adapt, glm.router_normalizes) == (None, True)
