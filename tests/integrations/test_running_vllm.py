"""A running vLLM takes a trainer's weights. Its kernels are those of examples/verl_on_cpu."""

import gc
import json
from multiprocessing import forkserver

import pytest

from pgkit.testing import run_ranks
from tests.hf import tiny, tiny_vision
from tests.words import save_with_tokenizer

pytest.importorskip("torch_vllm", reason="run `make test-running-vllm`")

# For these fields, vLLM has only one value, or another default than transformers.
CHANGES = {"mistral": {"hidden_act": "silu"}, "qwen3": {"attention_bias": False}}
LATENT = {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "rms_norm_eps": 1e-6}
CHANGES |= {"deepseek_v3": LATENT, "glm4_moe_lite": LATENT, "olmoe": {"rms_norm_eps": 1e-5}}
CHANGES |= {name: {"use_sliding_window": False} for name in ("qwen2", "qwen2_moe", "qwen3_moe")}
# vLLM has Qwen3.5 only with its tower, and its 0.24 cannot load an unquantised gpt-oss.
TEXT = [family for family in tiny.ALL if not family.startswith(("qwen3_5", "gpt_oss"))]
WITH_IMAGES = list(tiny_vision.MODELS)
# vLLM wants the published sections of positions to fill a head exactly.
WHOLE_HEADS = {"qwen3_5": 256, "qwen3_5_moe": 256, "qwen3_vl": 128, "qwen3_vl_moe": 128}
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
# Beside "all-linear". vLLM takes no adapter on only one of the experts' matrices, and one scale.
LORA = {
    "qwen3_vl_moe": {"target_parameters": EXPERTS},
    "qwen3_5_moe": {"target_parameters": EXPERTS[:1]},
    "olmoe": {"target_modules": ["q_proj", "k_proj"], "target_parameters": EXPERTS[1:]},
    "llama": {"rank_pattern": {"k_proj": 2}, "alpha_pattern": {"up_proj": 3}, "use_rslora": True},
}
# Once the ranks' server has emptied CUDA_VISIBLE_DEVICES, vLLM would expect Triton to work.
PRELOADED = ["vllm.triton_utils"]
PRELOADED += ["pgkit.testing.preload", __name__, "tests.integrations.in_vllm", "torch_vllm.supply"]
PRELOADED += ["vllm.v1.worker.cpu_worker", "vllm.model_executor.models.qwen3_5"]


@pytest.fixture(scope="module", autouse=True)
def ranks_fork_with_vllm_imported():
    forkserver.set_forkserver_preload(PRELOADED)
    forkserver.ensure_running()


def in_vllm(function, *args):
    """Only the ranks import vLLM, which is slow."""
    from tests.integrations import in_vllm

    gc.freeze()  # each engine collects garbage several times, and would walk all of vLLM's code
    return getattr(in_vllm, function)(*args)


def save(folder, name, **fields):
    if name in WITH_IMAGES:
        config = tiny_vision.config_of(name)
        # vLLM computes the rotary angles of every position that the model could have.
        config.get("text_config", config)["max_position_embeddings"] = 256
        if name in WHOLE_HEADS:
            config["text_config"]["head_dim"] = WHOLE_HEADS[name]
        config["architectures"] = [type(tiny_vision.saved(config, folder)).__name__]
        (folder / "config.json").write_text(json.dumps(config))
        tiny_vision.save_processor(folder)
    else:
        fields = {"num_hidden_layers": 2} | CHANGES.get(name, {}) | fields
        save_with_tokenizer(folder, name, **fields)


@pytest.mark.parametrize("name", TEXT + WITH_IMAGES)
def test_vllm_at_tp_2_takes_lora_merged_and_apart(name, tmp_path):
    save(tmp_path, name)
    arguments = ("merged_and_apart", tmp_path, LORA.get(name, {}), name in WITH_IMAGES)
    arguments += (name in tiny.WITH_EXPERTS or name.endswith("_moe"),)
    for found in run_ranks(in_vllm, 2, *arguments, timeout=600):
        assert max(found["merged"], found["apart"]) < 1e-5, found
        assert min(found["before"], found["without"]) > 1e-4, found


@pytest.mark.parametrize("name", tiny.HYBRIDS)
def test_vllm_at_tp_2_takes_whole_weights_where_lora_is_refused(name, tmp_path):
    save_with_tokenizer(tmp_path, name)
    for found in run_ranks(in_vllm, 2, "whole_weights", tmp_path, timeout=600):
        assert max(found["after"]) < 1e-5 < 1e-4 < min(found["before"]), found


def test_workers_in_their_own_processes_follow_each_step_and_refuse_another_model(tmp_path):
    save(tmp_path / "model", "qwen3_moe")
    save(tmp_path / "shallow", "qwen3_moe", num_hidden_layers=1, mlp_only_layers=[0])
    (found,) = run_ranks(in_vllm, 1, "with_own_workers", tmp_path, timeout=900)
    assert max(found["after"]) < 1e-5 < 1e-4 < min(found["before"]), found


def test_verls_default_lora_on_an_moe_reaches_vllm_and_what_cannot_is_refused(tmp_path):
    save(tmp_path / "model", "qwen3_moe")
    save(tmp_path / "latent", "deepseek_v3")
    ((without, apart),) = run_ranks(in_vllm, 1, "from_verls_actor", tmp_path, timeout=900)
    assert apart < 1e-5 < 1e-4 < without
