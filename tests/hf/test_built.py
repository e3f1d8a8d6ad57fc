"""A model that the user built exports as what it is, and a fault on one rank raises on all."""

import json

import pytest
import torch
import torch.distributed as dist
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer import TransformerConfig
from torch.nn import functional

from pgkit import ConfigError, GroupError, Layout, ProcessGroupCollection
from pgkit.families.built import config_as_built
from pgkit.hf import PretrainedError, from_pretrained, iter_weights, save_pretrained
from pgkit.testing import run_ranks
from pgkit.training import (
    compute_log_probs,
    convert_config,
    get_model,
    get_optimizer,
    gpt_layer_spec,
    gpt_model_kwargs,
    offload_megatron_param_and_grad,
    train_step,
)
from tests.hf import tiny

pytestmark = pytest.mark.newest


def build(described, groups, fields=None, **arguments):
    config = convert_config(described, groups=groups)
    vars(config).update(fields or {})

    def provide(**chunk):
        spec = gpt_layer_spec(config, chunk["vp_stage"])
        return GPTModel(config, spec, **gpt_model_kwargs(described) | arguments, **chunk)

    return get_model(provide, wrap_with_ddp=False, groups=groups)


def documents(folder):
    return {file.name: json.loads(file.read_text()) for file in folder.glob("*.json")}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    model = tiny.reference("qwen3", notes={"kept": True})
    model.generation_config.update(do_sample=True, temperature=0.25, eos_token_id=[2, 5])
    model.save_pretrained(folder)
    return folder


@pytest.mark.ranks(1)
def test_a_built_model_exports_like_a_loaded_one(source, tmp_path):
    from transformers import AutoConfig

    def exported(model, name, **options):
        save_pretrained(model, tmp_path / name, progress=False, **options)
        return documents(tmp_path / name)

    plain = documents(source)["config.json"]
    with ProcessGroupCollection.create(Layout()) as groups:
        expected = exported(from_pretrained(source, groups=groups, progress=False), "loaded")
        assert expected["generation_config.json"]["temperature"] == 0.25
        assert expected["config.json"]["notes"] == {"kept": True}
        forms = [source, str(source / "config.json"), AutoConfig.from_pretrained(source)]
        for number, form in enumerate(forms):
            assert exported(build(form, groups), str(number)) == expected
        model = build(plain, groups)
        assert exported(model, "dict") == {"config.json": expected["config.json"]}
        assert exported(model, "named", hf_config=source) == expected


def export_changed_models(folder):
    scaled = {"yarn_rotary_scaling_factor": 8.0, "yarn_mscale": 1.0, "yarn_mscale_all_dim": 0.0}
    arguments = [
        ("llama", "rotary_base", 1e4),
        ("llama", "rotary_percent", 0.5),
        ("llama", "rope_scaling", False),
        ("llama", "rope_scaling_factor", 8.0),
        ("llama", "position_embedding_type", "none"),
        ("qwen2", "rotary_base", 1e4),
        ("qwen2", "position_embedding_type", "rope"),
        ("qwen3", "seq_len_interpolation_factor", 2.0),
    ]
    fields = [
        ("llama", {"layernorm_epsilon": 0.5}),
        ("llama", {"activation_func": functional.relu}),
        ("llama", {"softmax_scale": 0.5}),
        ("llama", {"softmax_type": "off-by-one"}),
        ("llama", {"rotary_interleaved": True}),
        ("llama", {"num_query_groups": 4, "num_attention_heads": 16, "kv_channels": 4}),
        ("llama", scaled),
        ("mistral", {"window_size": (9, 0)}),
        ("qwen2", {"window_attn_skip_freq": 2}),
        ("qwen2", {"yarn_beta_fast": 2.0}),
        ("mixtral", {"moe_router_topk": 3}),
        ("mixtral", {"moe_router_pre_softmax": True}),
        ("mixtral", {"moe_router_force_load_balancing": True}),
    ]
    with ProcessGroupCollection.create(Layout(pp=2)) as groups:
        for family, name, value in arguments:
            model = build(tiny.config_of(family), groups, **{name: value})
            with pytest.raises(ConfigError, match=f"built with {name}={value!r}"):
                save_pretrained(model, folder)
        for family, changed in fields:
            with pytest.raises(ConfigError, match=f"built with .*{next(iter(changed))}="):
                save_pretrained(build(tiny.config_of(family), groups, changed), folder)
        assert not folder.exists()

        described = tiny.config_of("mistral", initializer_range=0.2)
        changed = {"layernorm_epsilon": 0.5, "attention_dropout": 0.0, "window_size": [3, 0]}
        changed["activation_func"] = lambda values: functional.gelu(values)  # equal, not identical
        model = build(described, groups, changed, rotary_base=20, max_sequence_length=32)
        assert len(dict(iter_weights(model))) == 48  # no config goes with these
        model[0].config.layernorm_epsilon = described["rms_norm_eps"]  # too late for the norms
        with pytest.raises(ConfigError, match=r"layernorm_epsilon=0\.5, rotary_base=20,"):
            save_pretrained(model, folder)
        model[0].config.layernorm_epsilon = 0.5
        truth = described | {"rms_norm_eps": 0.5, "rope_theta": torch.tensor(20.0)}
        save_pretrained(model, folder, hf_config=truth, progress=False)
        return tiny.logits_of(model, groups)


def test_an_export_is_the_model_as_built_or_is_refused_by_name(tmp_path):
    logits = run_ranks(export_changed_models, 2, tmp_path / "model")[0]
    exported = tiny.reload(tmp_path / "model")
    assert exported.config.attention_dropout == 0
    torch.testing.assert_close(logits, tiny.expected_logits(exported), atol=1e-4, rtol=0)


@pytest.mark.ranks(1)
def test_megatron_settings_that_change_the_model_are_refused_at_once_or_on_export():
    settings = {
        "softmax_type": "off-by-one",
        "no_rope_freq": 2,
        "bias_activation_fusion": True,
        "moe_apply_probs_on_input": True,
        "moe_router_load_balancing_type": "sinkhorn",
        "attn_logit_softcapping": 5.0,
        "use_mup": True,
        "mup_output_mult": 2.0,
        "activation_func_tanh_clamp_scale": 2.0,
    }
    described = tiny.config_of("mixtral", hidden_act="gelu")
    with ProcessGroupCollection.create(Layout()) as groups:
        for name in settings.keys() & TransformerConfig.__dataclass_fields__.keys():
            config = convert_config(described, groups=groups)
            setattr(config, name, settings[name])
            chunk = torch.nn.Module()
            chunk.config = config
            with pytest.raises(ConfigError, match=f"built with {name}="):
                config_as_built(chunk, described)
        for name, value in (("no_rope_freq", 2), ("bias_activation_fusion", True)):
            with pytest.raises(ConfigError, match=f"{name}={value} contradicts the model"):
                convert_config(described, {name: value}, groups=groups)
        chosen = convert_config(described, {"softmax_type": "off-by-one"}, groups=groups)
        assert chosen.softmax_type == "off-by-one"


@pytest.mark.ranks(2)
def test_a_fault_on_one_rank_raises_on_all(source, tmp_path):
    def on_second(bad, good=None):
        return bad if dist.get_rank() == 1 else good

    def save(model, **options):
        save_pretrained(model, tmp_path / "saved", **options)

    with ProcessGroupCollection.create(Layout(2)) as groups:
        plain = documents(source)["config.json"]
        for message, options in {
            "wrap_with_ddp": {"wrap_with_ddp": on_second(False, True)},
            "use_distributed_optimizer": {
                "ddp_config": on_second({"use_distributed_optimizer": 0})
            },
            "the model's config": {"hf_config": on_second(plain | {"rms_norm_eps": 0.5})},
        }.items():
            with pytest.raises(ConfigError, match=f"{message} is .* on rank 0 but .* on rank 1"):
                from_pretrained(source, groups=groups, **options)
        model = from_pretrained(source, groups=groups, hf_config=on_second(plain), progress=False)
        for export in (iter_weights, save):
            with pytest.raises(ConfigError, match="The model holds str"):
                export(on_second("model", model), groups=groups)
            with pytest.raises(GroupError, match="is not a collection"):
                export(model, groups=on_second("groups"))
            with pytest.raises(ConfigError, match="ignore=7"):
                export(model, ignore=on_second(7, ()))
            with pytest.raises(PretrainedError, match="local object"):
                export(model, hf_config=plain | {"notes": on_second(lambda: None)})
        weights = iter_weights(model, bucket_bytes=1)
        next(weights)
        if dist.get_rank() == 1:
            offload_megatron_param_and_grad(model)
        for export in (lambda _: next(weights), iter_weights, save):
            with pytest.raises(ConfigError, match="offloaded"):
                export(model)
    assert not (tmp_path / "saved").exists()


@pytest.mark.ranks(1)
def test_the_config_may_name_the_file_of_the_weights(source, tmp_path):
    from safetensors.torch import save_file

    folder, weights = tmp_path / "model", tiny.stored(source)
    folder.mkdir()
    save_file(weights, folder / "tuned.safetensors")
    save_file({name: -tensor for name, tensor in weights.items()}, folder / "model.safetensors")
    config = documents(source)["config.json"] | {"transformers_weights": "tuned.safetensors"}
    (folder / "config.json").write_text(json.dumps(config))
    with ProcessGroupCollection.create(Layout()) as groups:
        save_pretrained(from_pretrained(folder, groups=groups), tmp_path / "saved")
        (folder / "generation_config.json").symlink_to("lost")
        with pytest.raises(ConfigError, match=r"Cannot read .*generation_config\.json"):
            from_pretrained(folder, groups=groups)
    tiny.assert_same_bits(tiny.stored(tmp_path / "saved"), weights)
    assert "transformers_weights" not in documents(tmp_path / "saved")["config.json"]


def run_and_step(source):
    sgd = {"optimizer": "sgd", "lr": 0.5, "sgd_momentum": 0, "weight_decay": 0, "clip_grad": 0}
    outcomes = []
    with ProcessGroupCollection.create(Layout(tp=2)) as groups:
        for split in (False, True):
            model = from_pretrained(
                source,
                groups=groups,
                megatron_config={"sequence_parallel": split},
                ddp_config={"use_distributed_optimizer": False},
                progress=False,
            )
            log_probs = compute_log_probs(model, [tiny.BATCH])[0].cpu()
            train_step(model, get_optimizer(model, sgd), [tiny.BATCH])
            outcomes.append((log_probs, {name: w.cpu() for name, w in iter_weights(model)}))
    return outcomes


@pytest.mark.patches
def test_padded_vocabulary_absent_biases_yarn_and_pad_token_match_transformers(tmp_path):
    pad = int(tiny.BATCH["input_ids"][0, 3])
    reference = tiny.reference(
        "qwen3", rope_scaling=tiny.YARN, attention_dropout=0, num_hidden_layers=2, pad_token_id=pad
    )
    reference.save_pretrained(tmp_path)
    logits = reference(tiny.BATCH["input_ids"]).logits
    losses = functional.cross_entropy(logits.mT, tiny.BATCH["labels"], reduction="none")
    losses.mean().backward()
    torch.optim.SGD(reference.parameters(), lr=0.5).step()
    for log_probs, weights in run_ranks(run_and_step, 2, tmp_path)[0]:
        torch.testing.assert_close(log_probs, -losses.detach(), atol=1e-4, rtol=0)
        torch.testing.assert_close(weights, dict(reference.named_parameters()), atol=1e-5, rtol=0)
