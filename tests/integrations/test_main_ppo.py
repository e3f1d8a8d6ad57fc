"""verl's unedited main_ppo, with real Ray and a running vLLM, against a replay in transformers."""

import importlib
import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.hf import tiny
from tests.integrations.replay import Replay

EXAMPLE = Path(__file__).parents[2] / "examples/verl_on_cpu"
ACTOR, REFERENCE = "actor_rollout_ref.actor", "actor_rollout_ref.ref"
ROLLOUT = "actor_rollout_ref.rollout"

pytest.importorskip("torch_vllm", reason="run `make test-main-ppo`")


def run(command, folder, name, overrides):
    """Each step's metrics and rollouts."""
    overrides = [*overrides, f"trainer.rollout_data_dir={folder / name}", "trainer.logger=[file]"]
    # With Adam's usual epsilon, a gradient that is only rounding would make a whole step.
    overrides += [
        f"+{role}.optim.override_optimizer_config.adam_eps=1e-4" for role in (ACTOR, "critic")
    ]
    log = folder / f"{name}.jsonl"
    printed, options = folder / f"{name}.log", {"stderr": subprocess.STDOUT}
    options |= {"env": os.environ | {"VERL_FILE_LOGGER_PATH": str(log)}, "timeout": 1800}
    for _ in range(3):  # on a busy machine, Ray itself may give up before verl has begun
        with printed.open("w") as output:
            done = subprocess.run([*command, *overrides], stdout=output, **options)
        if "The current node timed out during startup" not in printed.read_text():
            break
    assert not done.returncode, printed.read_text()[-6000:]
    return {
        line["step"]: (line["data"], json_lines(folder / name / f"{line['step']}.jsonl"))
        for line in json_lines(log)
    }


def json_lines(path):
    return list(map(json.loads, path.read_text().splitlines()))


def assert_as_replayed(steps, replay):
    for step, (metrics, rollouts) in steps.items():
        assert metrics["training/rollout_probs_diff_max"] < 1e-5, step
        expected = replay.step(rollouts)
        found = {name: metrics[name] for name in expected}
        assert found == pytest.approx(expected, rel=1e-4, abs=1e-5), step


def test_the_make_targets_grpo_learns_as_transformers_would(tmp_path):
    steps = run([EXAMPLE / "grpo", tmp_path], tmp_path, "grpo", [])
    assert list(steps) == [1, 2, 3, 4, 5, 6]
    assert_as_replayed(steps, Replay(tmp_path / "model", lr=1e-2))
    # Rollouts differ between runs. In transformers the gain is 0.65, with a deviation of 0.04.
    assert steps[6][0]["critic/score/mean"] > steps[1][0]["critic/score/mean"] + 0.3


@pytest.fixture
def task(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE)
    return importlib.import_module("task")


def save_moe(task, folder, *head, **fields):
    fields |= {"vocab_size": len(task.LETTERS), "eos_token_id": 0, "attention_dropout": 0.0}
    fields |= {"num_hidden_layers": 2, "mlp_only_layers": [], "use_sliding_window": False}
    tiny.reference("qwen3_moe", *head, **fields).save_pretrained(folder)
    task.write_tokenizer(folder)


def test_lora_on_an_moe_goes_apart_with_only_its_rank_given(tmp_path, task):
    import safetensors.torch

    save_moe(task, tmp_path / "model")
    overrides = ["actor_rollout_ref.model.lora_rank=4", "trainer.total_training_steps=3"]
    overrides += [f"{ACTOR}.use_kl_loss=True", "trainer.save_freq=3", f"{ROLLOUT}.n=4"]
    steps = run([EXAMPLE / "grpo", tmp_path], tmp_path, "lora", overrides)
    assert list(steps) == [1, 2, 3]
    for step, (metrics, _) in steps.items():
        assert metrics["training/rollout_probs_diff_max"] < 1e-5, step
    assert steps[1][0]["actor/kl_loss"] < 1e-8 < 1e-3 < steps[3][0]["actor/kl_loss"]
    adapter = tmp_path / "saves/global_step_3/actor/model/huggingface/adapter"
    trained = safetensors.torch.load_file(adapter / "adapter_model.safetensors")
    of_experts = [each for name, each in trained.items() if "experts" in name and "_B" in name]
    assert [bool(each.any()) for each in of_experts] == [True] * 4


def test_ppo_on_an_moe_with_three_layouts_resumes_on_another(tmp_path, task):
    save_moe(task, tmp_path / "model")
    save_moe(task, tmp_path / "critic", "TokenClassification", num_labels=1)
    task.write_prompts(tmp_path / "data.parquet")

    common = [
        f"actor_rollout_ref.model.path={tmp_path}/model",
        f"critic.model.path={tmp_path}/critic",
    ]
    common += [f"data.{part}_files={tmp_path}/data.parquet" for part in ("train", "val")]
    common += ["data.train_batch_size=8", "data.max_prompt_length=16", "data.max_response_length=6"]
    common += [f"reward.custom_reward_function.path={EXAMPLE}/task.py"]
    common += [f"{ACTOR}.use_kl_loss=True", f"{ACTOR}.kl_loss_coef=0.1"]
    common += [f"{ROLLOUT}.dtype=float32", f"{ROLLOUT}.calculate_log_probs=True"]
    common += [f"trainer.default_local_dir={tmp_path}/saves", "trainer.val_before_train=False"]
    for role in (ACTOR, "critic"):
        common += [f"{role}.megatron.dtype=float32", f"{role}.optim.lr=1e-3"]
        common += [f"{role}.ppo_mini_batch_size=8", f"{role}.ppo_epochs=2"]
        common += [f"{role}.use_dynamic_bsz=True"]
    first = ["trainer.n_gpus_per_node=2", "trainer.total_training_steps=2", "trainer.save_freq=2"]
    first += [f"{ACTOR}.megatron.expert_model_parallel_size=2"]
    first += [f"{REFERENCE}.megatron.expert_model_parallel_size=1"]
    first += [f"{REFERENCE}.megatron.pipeline_model_parallel_size=2"]
    first += ["critic.megatron.tensor_model_parallel_size=2"]

    replay = Replay(tmp_path / "model", lr=1e-3, critic=tmp_path / "critic", kl=0.1, epochs=2)
    steps = run([EXAMPLE / "main_ppo"], tmp_path, "first", common + first)
    assert list(steps) == [1, 2]
    assert_as_replayed(steps, replay)
    steps = run(
        [EXAMPLE / "main_ppo"], tmp_path, "resumed", [*common, "trainer.total_training_steps=4"]
    )
    assert list(steps) == [3, 4]
    assert_as_replayed(steps, replay)
