"""The engine inside verl's own unedited code, against one rank and transformers."""

import importlib.util
import json
import os
import re
import shutil
from unittest.mock import Mock

import pytest
import torch
from torch.utils.data import DistributedSampler

from pgkit import ConfigError, hf, training
from pgkit.testing import run_ranks
from pgkit.upstream.megatron.wrappers import inner_optimizers
from tests.checkpoint.stock_runs import DP_RESHARDABLE, save_state, stock_state
from tests.hf import tiny
from tests.words import save_as_multimodal, save_with_tokenizer

if not importlib.util.find_spec("verl"):
    pytest.skip("runs on verl's lane", allow_module_level=True)

from tests.integrations import in_verl

CHATS = [(f"{n}+{n * n}", " ".join([str(n + n * n)] * (1 + n % 4))) for n in range(32)]
ADAMW = {"lr": 1e-2, "betas": (0.9, 0.999), "eps": 1e-4, "weight_decay": 0.1}


@pytest.fixture(scope="module", autouse=True)
def ranks_fork_with_verl_imported():
    in_verl.start_forkserver()


def sft_in_transformers(model, folder):
    import transformers

    encode = transformers.PreTrainedTokenizerFast.from_pretrained(folder).encode
    decayed = [p for p in model.parameters() if p.dim() > 1]
    others = {"params": [p for p in model.parameters() if p.dim() == 1], "weight_decay": 0.0}
    optimizer, steps = torch.optim.AdamW([{"params": decayed}, others], **ADAMW), {}
    order = torch.tensor(list(DistributedSampler(CHATS, num_replicas=1, rank=0)))
    for step, batch in enumerate(order.split(8), 1):
        losses = []
        for question, answer in (CHATS[n] for n in batch):
            prompt, ids = (
                encode(f"u={question};a="),
                torch.tensor(encode(f"u={question};a={answer};")),
            )
            each = torch.nn.functional.cross_entropy(
                model(ids[None]).logits[0, :-1], ids[1:], reduction="none"
            )
            losses.append(each[len(prompt) - 1 :])
        (loss := torch.cat(losses).mean()).backward()
        steps[step] = loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()
        optimizer.step()
        optimizer.zero_grad()
    return steps


def test_the_sft_trainer_equals_one_rank_and_transformers_and_resumes_on_another_layout(tmp_path):
    import pandas

    reference = save_with_tokenizer(tmp_path / "model", "qwen3", num_hidden_layers=3)
    chats = [
        [{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in CHATS
    ]
    pandas.DataFrame({"messages": chats}).to_parquet(tmp_path / "data.parquet")
    common = [
        "trainer.total_epochs=1",
        "trainer.save_freq=2",
        "optim.lr=1e-2",
        "optim.weight_decay=0.1",
    ]
    common += ["+optim.override_optimizer_config.adam_eps=1e-4"]
    resume = [
        "trainer.resume_mode=resume_path",
        f"trainer.resume_from_path={tmp_path}/four/global_step_2",
    ]
    for name, ranks, overrides in (
        ("one", 1, []),
        ("four", 4, in_verl.sizes("engine", tp=2, pp=2)),
        ("resumed", 2, in_verl.sizes("engine", cp=2) + resume),
    ):
        run_ranks(
            in_verl.run_sft, ranks, tmp_path, name, common + overrides, backend=None, timeout=300
        )
    expected = sft_in_transformers(reference, tmp_path / "model")
    for name, first in (("one", 1), ("four", 1), ("resumed", 3)):
        later = {step: expected[step] for step in range(first, 5)}
        torch.testing.assert_close(in_verl.logged(tmp_path, name), later, atol=1e-5, rtol=1e-5)
    trained = tiny.reload(tmp_path / "resumed/global_step_4/model/huggingface").state_dict()
    torch.testing.assert_close(trained, reference.state_dict(), atol=1e-4, rtol=0)


def ppo_update(folder, overrides, layout):
    config = in_verl.ppo_config(folder, overrides, **layout)
    actor, ref, critic = (in_verl.worker_of(config, role) for role in ("actor", "ref", "critic"))
    columns, replay = in_verl.rollouts_of_one_prompt(), {"enable_routing_replay": True}
    old = in_verl.infer(actor, columns, calculate_entropy=True, **replay)
    outputs = {
        "old_log_probs": old["log_probs"],
        "ref_log_prob": in_verl.infer(ref, columns)["log_probs"],
        "values": in_verl.infer(critic, columns)["values"],
    }
    columns |= {name: in_verl.of_responses(each, columns) for name, each in outputs.items()}
    routed = columns | {"routed_experts": old["routed_experts"]}
    steps = (
        in_verl.update(actor, routed, calculate_entropy=True, **replay),
        in_verl.update(critic, columns),
    )
    emptied = not critic.engine.module[0].buffers[0].param_data.untyped_storage().nbytes()
    assert emptied == config.critic.megatron.param_offload
    weights = dict(actor.engine.get_per_tensor_param()[0])
    # A sample's last token has no label, so its value depends on the next one in the microbatch.
    old, outputs = (
        {name: [one[:-1] for one in each] for name, each in found.items()}
        for found in (old, outputs)
    )
    with critic.engine.eval_mode():
        return old, outputs, weights, dict(hf.iter_weights(critic.engine.module)), steps


def test_a_ppo_update_of_actor_and_critic_equals_one_ranks(tmp_path):
    reference, actor = (
        save_with_tokenizer(
            tmp_path / "model", "qwen3_moe", num_hidden_layers=3, mlp_only_layers=[0]
        ),
        "actor_rollout_ref.actor",
    )
    replay = [f"{actor}.megatron.router_replay.mode=R2"]
    offload = [
        f"{role}.megatron.{part}_offload=true"
        for role in (actor, "critic")
        for part in ("param", "optimizer")
    ]
    options = {"backend": None, "timeout": 300}
    (expected,) = run_ranks(ppo_update, 1, tmp_path, replay, {}, **options)
    overrides = [*replay, *offload, f"{actor}.use_prefix_grouper=True"]
    ranks = run_ranks(ppo_update, 4, tmp_path, overrides, {"pp": 2, "ep": 2}, **options)
    torch.testing.assert_close([rank[:4] for rank in ranks], [expected[:4]] * 4, atol=1e-4, rtol=0)
    torch.testing.assert_close(
        [rank[4] for rank in ranks[2:]], [expected[4]] * 2, atol=1e-5, rtol=1e-5
    )
    old, outputs, weights, of_critic, _ = expected
    for at, ids in enumerate(in_verl.rollouts_of_one_prompt()["input_ids"]):
        tokens = torch.distributions.Categorical(logits=reference(ids[None]).logits[0, :-1] / 0.7)
        found = old["log_probs"][at], outputs["ref_log_prob"][at], old["entropy"][at]
        torch.testing.assert_close(
            found, (*[tokens.log_prob(ids[1:])] * 2, tokens.entropy()), atol=1e-4, rtol=0
        )
    for name, before in tiny.stored(tmp_path / "model").items():
        assert not weights[name].equal(before)
        assert name == "lm_head.weight" or not of_critic[name].equal(before)


ACTOR = "actor_rollout_ref.actor"
REFUSED = {
    f"{ACTOR}.megatron.dynamic_context_parallel=true": "dynamic_context_parallel",
    f"{ACTOR}.optim.optimizer=soap": "optimizer='soap'",
    f"{ACTOR}.calculate_sum_pi_squared=true": "calculate_sum_pi_squared",
    f"+{ACTOR}.megatron.override_transformer_config.qk_clip=true": "qk_clip",
    f"+{ACTOR}.megatron.override_mcore_model_config.moe_config.other=1": "moe_config.other",
    "actor_rollout_ref.rollout.checkpoint_engine.backend=delta_sharded": "delta_sharded",
    "distillation.enabled=true distillation.distillation_loss.loss_mode=forward_kl_topk": "topk",
    "actor_rollout_ref.model.mtp.enable=true": "mtp.enable",
    "actor_rollout_ref.model.enable_activation_offload=true": "enable_activation_offload",
    "actor_rollout_ref.model.lora_rank=4 "
    "actor_rollout_ref.rollout.checkpoint_engine.backend=nccl": "lora.merge=True",
    "trainer.default_hdfs_dir=uploads": "trainer.default_hdfs_dir",
    "actor_rollout_ref.model.lora.rank=4 actor_rollout_ref.model.lora.type=dora": "type='dora'",
    "actor_rollout_ref.model.lora.rank=4 actor_rollout_ref.model.lora_rank=8": "contradicts",
    "actor_rollout_ref.model.lora_rank=4 actor_rollout_ref.model.lora.alpha=64": "lora.alpha=64",
    f"actor_rollout_ref.model.lora_rank=4 {ACTOR}.megatron.use_dist_checkpointing=true "
    f"{ACTOR}.megatron.dist_checkpointing_path=saved": "use_dist_checkpointing",
}


def lora_and_refusals(folder):
    for override, message in REFUSED.items():
        with pytest.raises(ConfigError, match=message):
            in_verl.worker_of(in_verl.ppo_config(folder, override.split(), tp=2), "actor")
    lora = ["actor_rollout_ref.model.lora_rank=4", f"{ACTOR}.use_kl_loss=false"]
    actor, columns = (
        in_verl.worker_of(in_verl.ppo_config(folder, lora, tp=2), "actor"),
        in_verl.rollouts(),
    )
    with pytest.raises(ConfigError, match="calculate_sum_pi_squared"):
        in_verl.infer(actor, columns, calculate_sum_pi_squared=True)
    before = in_verl.infer(actor, columns)["log_probs"]
    in_verl.update(actor, columns | {"old_log_probs": in_verl.of_responses(before, columns)})
    torch.testing.assert_close(
        in_verl.infer(actor, columns, no_lora_adapter=True)["log_probs"], before
    )
    base, config = actor.engine.get_per_tensor_param()
    first = next(base)  # the adapter is on again while the rest is yet to come
    assert not in_verl.infer(actor, columns)["log_probs"][0].equal(before[0])
    tiny.assert_same_bits(dict([first, *base]), tiny.stored(folder / "model"))
    adapter = dict(actor.engine.get_per_tensor_param(base_sync_done=True)[0])
    for step in (1, 2):
        actor.save_checkpoint(str(folder / f"saves/{step}"), global_step=step, max_ckpt_to_keep=1)
    assert os.listdir(folder / "saves") == ["2"]
    return config, adapter, in_verl.infer(actor, columns)["log_probs"], before


def test_lora_goes_to_the_rollout_as_peft_takes_it_and_other_settings_are_refused(tmp_path):
    import peft

    base = save_with_tokenizer(tmp_path / "model", "qwen3", num_hidden_layers=2)
    config, adapter, found, before = run_ranks(
        lora_and_refusals, 2, tmp_path, backend=None, timeout=300
    )[0]
    model = peft.get_peft_model(base, peft.LoraConfig(**config))
    assert not peft.set_peft_model_state_dict(model, adapter).unexpected_keys
    ids = in_verl.rollouts()["input_ids"][0]
    tokens = torch.distributions.Categorical(logits=model(ids[None]).logits[0, :-1] / 0.7)
    torch.testing.assert_close(found[0][:-1], tokens.log_prob(ids[1:]), atol=1e-4, rtol=0)
    assert (found[0] - before[0]).abs().max() > 1e-2
    exported = tmp_path / "saves/2/model/huggingface"
    assert {"config.json", "tokenizer.json"} <= set(os.listdir(exported))
    saved = peft.PeftModel.from_pretrained(tiny.reload(tmp_path / "model"), exported / "adapter")
    torch.testing.assert_close(saved(ids[None]).logits, model(ids[None]).logits)


def actor_with(folder, *overrides):
    settings = [f"{ACTOR}.{each}" for each in ("use_kl_loss=false", *overrides)]
    return in_verl.worker_of(in_verl.ppo_config(folder, settings), "actor")


def stepped(actor):
    columns, one_row = in_verl.rollouts(), {"max_token_len_per_gpu": 96}
    old = in_verl.of_responses(in_verl.infer(actor, columns, **one_row)["log_probs"], columns)
    return in_verl.update(actor, columns | {"old_log_probs": old}, **one_row)


def partial_checkpoints_and_modes(folder):
    from verl.utils import megatron_utils

    settings = ("checkpoint.save_contents=[model,extra]", "optim.lr_warmup_steps=10")
    actor, resumed = (actor_with(folder, *settings, "megatron.param_offload=true") for _ in "ab")
    stepped(actor)
    actor.save_checkpoint(str(folder / "saved"), global_step=1)
    resumed.load_checkpoint(str(folder / "saved"))
    assert resumed.engine.lr_scheduler.num_steps == actor.engine.lr_scheduler.num_steps > 0
    with pytest.raises(ConfigError, match="has no 'model'"):
        actor_with(folder, "checkpoint.save_contents=[hf_model]").load_checkpoint(str(folder))
    with pytest.raises(ConfigError, match="delta_sharded"):
        actor.engine.get_per_tensor_param_shard()

    torch.Tensor.pin_memory = lambda tensor: tensor  # there is no GPU
    kept = megatron_utils.copy_megatron_model_to_cpu(actor.engine.module)
    stepped(actor)
    megatron_utils.restore_megatron_model_from_cpu(actor.engine.module, kept)
    tiny.assert_same_bits(
        *(dict(each.engine.get_per_tensor_param()[0]) for each in (actor, resumed))
    )
    assert actor_with(folder, "megatron.dtype=float16").engine.optimizer.get_loss_scale() == 2**15


def test_partial_checkpoints_fp16_and_the_asynchronous_trainers_copies(tmp_path):
    save_with_tokenizer(tmp_path / "model", "qwen3", num_hidden_layers=2)
    run_ranks(partial_checkpoints_and_modes, 1, tmp_path, backend=None, timeout=300)


def megatrons_objective_and_files(folder):
    def gradient(actor, weight):
        with actor.engine.train_mode():
            actor.engine.forward_backward_batch(
                in_verl.batch_for(actor, in_verl.rollouts()),
                lambda model_output, **_: (model_output["log_probs"].values().sum() * weight, {}),
            )
            embedding = training.unwrap_model(actor.engine.module)[0].embedding.word_embeddings
            return embedding.weight.main_grad.clone()

    def overriding(setting):
        own = [f"+{ACTOR}.megatron.override_transformer_config.{setting}"]
        return in_verl.worker_of(in_verl.ppo_config(folder, own), "actor")

    pad = int(in_verl.rollouts()["input_ids"][0][1])
    padding = [f"+actor_rollout_ref.model.override_config.pad_token_id={pad}"]
    actor = in_verl.worker_of(in_verl.ppo_config(folder, padding), "actor")
    assert not gradient(actor, 0).any()
    assert not gradient(overriding("moe_router_load_balancing_type=none"), 0).any()
    assert gradient(overriding("moe_router_load_balancing_type=aux_loss"), 0).any()
    assert gradient(actor, 1)[pad].any()

    for step in (1, 2, 3):
        actor.save_checkpoint(str(folder / f"saves/{step}"), global_step=step, max_ckpt_to_keep=1)
        if step == 1:
            (folder / "saves/1/scores.txt").write_text("the user's")
    assert sorted(os.listdir(folder / "saves")) == ["1", "3"]
    assert os.listdir(folder / "saves/1") == ["scores.txt"]
    manifest = json.loads((folder / "saves/3/ckpt_contents.json").read_text())
    assert manifest["contents"]["model"]["path"] == "model/huggingface"
    tiny.assert_same_bits(
        tiny.stored(folder / "saves/3/model/huggingface"), tiny.stored(folder / "model")
    )

    sharded = actor_with(folder, "megatron.use_dist_checkpointing=true")
    stepped(sharded)
    sharded.save_checkpoint(str(folder / "sharded"), global_step=1)
    start = f"megatron.dist_checkpointing_path={folder}/sharded/model/dist_ckpt"
    started = actor_with(folder, "megatron.use_dist_checkpointing=true", start)
    expected = tiny.stored(folder / "sharded/model/huggingface")
    tiny.assert_same_bits(dict(started.engine.get_per_tensor_param()[0]), expected)

    shutil.rmtree(folder / "sharded/model")  # what is left is all that earlier releases wrote
    (folder / "sharded/ckpt_contents.json").unlink()
    (resumed := actor_with(folder)).load_checkpoint(str(folder / "sharded"))
    assert stepped(resumed) == stepped(sharded)
    shutil.rmtree(folder / "saves/3/pgkit")
    with pytest.raises(ConfigError, match="another engine wrote it"):
        actor.load_checkpoint(str(folder / "saves/3"))


def test_defaults_give_the_objective_and_the_files_of_verls_megatron_engine(tmp_path):
    save_with_tokenizer(tmp_path / "model", "qwen3_moe", num_hidden_layers=2, mlp_only_layers=[0])
    config = json.loads((path := tmp_path / "model/config.json").read_text())
    path.write_text(json.dumps(config | {"output_router_logits": True}))
    run_ranks(megatrons_objective_and_files, 1, tmp_path, backend=None, timeout=300)


def replay_a_rollouts_routes(folder):
    actor, columns = actor_with(folder, "megatron.router_replay.mode=R3"), in_verl.rollouts()
    free = in_verl.infer(actor, columns)["log_probs"]
    config = actor.engine.module[0].config
    row = torch.arange(config.moe_router_topk).expand(config.num_layers, -1)
    routes = [row.repeat(len(ids), 1, 1) for ids in columns["input_ids"]]
    routes[1][-3:] = 0  # verl pads what follows the last generated token
    columns["response_mask"][1][-2:] = 0
    columns["routed_experts"] = routes
    forced = in_verl.infer(actor, columns, enable_routing_replay=True)["log_probs"]
    ids, known = columns["input_ids"][1][None], routes[1][None, :-3]
    direct = {"input_ids": ids[:, :-3], "labels": ids[:, 1:-2], "routed_experts": known}
    (expected,) = training.compute_log_probs(actor.engine.module, [direct], temperature=0.7)
    torch.testing.assert_close(forced[1][:-3], expected[0])
    assert (forced[1] - free[1]).abs().max() > 1e-2
    columns["old_log_probs"] = in_verl.of_responses(forced, columns)
    losses, _ = in_verl.update(actor, columns, enable_routing_replay=True)
    # Only on the same routes is the first step's ratio 1, and its loss the mean advantage.
    kept = torch.cat(columns["advantages"])[torch.cat(columns["response_mask"]).bool()]
    assert losses[0] == pytest.approx(-kept.mean().item(), abs=1e-5)


def test_r3_replays_a_rollouts_routes_up_to_its_last_generated_token(tmp_path):
    save_with_tokenizer(tmp_path / "model", "qwen3_moe")
    run_ranks(replay_a_rollouts_routes, 1, tmp_path, backend=None, timeout=300)


def sent_to_the_rollout(folder):
    def engine(*overrides):
        settings = [f"actor_rollout_ref.model.{each}" for each in overrides]
        return in_verl.worker_of(in_verl.ppo_config(folder, settings), "actor").engine

    adapted = engine("lora_rank=4")
    sent = (
        each.get_per_tensor_param() for each in (engine("lora_rank=4", "lora.merge=true"), adapted)
    )
    adapter, _ = adapted.get_per_tensor_param(base_sync_done=True)
    return [dict(weights) for weights, _ in sent], list(dict(adapter))


def test_the_rollout_of_a_multimodal_model_gets_that_models_names(tmp_path):
    expected = save_as_multimodal(tmp_path / "model")
    ((wholes, adapter),) = run_ranks(sent_to_the_rollout, 1, tmp_path, backend=None, timeout=300)
    stored = tiny.stored(tmp_path / "model")
    for whole in wholes:
        assert len(whole) == len(stored) > len(expected)  # with the tower
        text = {name: each for name, each in stored.items() if "language_model" in name}
        tiny.assert_same_bits({name: whole[name] for name in text}, text)
    adapted = {re.sub(r"^base_model\.model\.|lora_[AB]\.", "", name) for name in adapter}
    assert adapted == {name for name in expected if "_proj" in name}


def resume_in_bf16(folder):
    settings = [f"{ACTOR}.use_kl_loss=false", f"{ACTOR}.megatron.dtype=bfloat16"]
    settings += [f"{ACTOR}.megatron.virtual_pipeline_model_parallel_size=2"]
    settings += ["actor_rollout_ref.model.lora_rank=4", f"+{ACTOR}.checkpoint.save_lora_only=true"]
    config = in_verl.ppo_config(folder, settings, pp=2)
    actor, resumed = (in_verl.worker_of(config, "actor") for _ in "ab")
    stepped(actor)
    with pytest.raises(ConfigError, match="hdfs_path"):
        actor.save_checkpoint(str(folder / "saved"), str(folder / "uploads"), global_step=1)
    resumed.load_checkpoint(str(folder / "saved"))
    assert stepped(actor) == stepped(resumed)
    tiny.assert_same_bits(
        *(dict(hf.iter_weights(each.engine.module, merge_lora=False)) for each in (actor, resumed))
    )


def test_an_interleaved_bf16_adapter_resumes_from_a_save_whose_upload_was_refused(tmp_path):
    save_with_tokenizer(tmp_path / "model", "qwen3")
    run_ranks(resume_in_bf16, 2, tmp_path, backend=None, timeout=300)


OVERRIDE = f"+{ACTOR}.optim.override_optimizer_config"
OPTIMIZERS = {
    "HybridDeviceOptimizer": [
        f"{OVERRIDE}.optimizer_cpu_offload=True",
        f"{OVERRIDE}.optimizer_offload_fraction=1",
        f"{OVERRIDE}.overlap_cpu_optimizer_d2h_h2d=True",
        f"{OVERRIDE}.use_precision_aware_optimizer=True",
        f"{OVERRIDE}.main_grads_dtype=bf16",
    ],
    "FusedAdam": [
        f"{ACTOR}.optim.use_precision_aware_optimizer=True",
        f"{ACTOR}.optim.main_grads_dtype=bf16",
        f"{ACTOR}.optim.exp_avg_dtype=bf16",
    ],
    "TensorParallelMuon": [
        f"{ACTOR}.optim.optimizer=muon",
        f"{ACTOR}.optim.use_layer_wise_distributed_optimizer=True",
        f"{ACTOR}.optim.muon_match_adamw_update_rms=True",
    ],
}
IN_BF16 = [f"{ACTOR}.use_kl_loss=false", f"{ACTOR}.megatron.dtype=bfloat16"]
IN_BF16 += [f"{ACTOR}.megatron.{part}_offload=true" for part in ("param", "optimizer")]


def assert_they_go_on_alike(*actors):
    first, second = map(stepped, actors)
    assert first == second
    tiny.assert_same_bits(*(dict(each.engine.get_per_tensor_param()[0]) for each in actors))


def each_optimizer_resumes(folder):
    from verl.utils.megatron.optimizer import init_megatron_optim_config

    for kind, overrides in OPTIMIZERS.items():
        config = in_verl.ppo_config(folder, IN_BF16 + overrides, tp=2)
        actor, resumed = (in_verl.worker_of(config, "actor") for _ in "ab")
        inners = inner_optimizers(actor.engine.optimizer)
        assert kind in {type(inner.optimizer).__name__ for inner in inners}
        own, optim = inners[0].config, actor.engine.optimizer_config
        if kind == "TensorParallelMuon":
            theirs = init_megatron_optim_config(optim)
            assert own.muon_extra_scale_factor == theirs.muon_extra_scale_factor != 1
        else:
            assert next(actor.engine.module[0].parameters()).main_grad.dtype == torch.bfloat16
            assert (own.exp_avg_dtype == torch.bfloat16) == (kind == "FusedAdam")
        stepped(actor)
        actor.save_checkpoint(str(folder / kind), global_step=1)
        resumed.load_checkpoint(str(folder / kind))
        assert_they_go_on_alike(actor, resumed)

    # The files of verl's Megatron engine: Hugging Face weights, and Megatron's own optimizer state.
    overrides = [*OPTIMIZERS["HybridDeviceOptimizer"], f"{ACTOR}.optim.lr_warmup_steps=10"]
    config = in_verl.ppo_config(folder, IN_BF16 + overrides)
    actor, resumed = (in_verl.worker_of(config, "actor") for _ in "ab")
    stepped(actor)
    engine, saved = actor.engine, folder / "global_step_1/actor"
    with engine.train_mode():
        hf.save_pretrained(engine.module, saved / "model/huggingface", progress=False)
        _, state = stock_state(engine.module, engine.optimizer, engine.groups, DP_RESHARDABLE)
        state["lr_scheduler"] = engine.lr_scheduler.state_dict()
        save_state(saved / "optimizer/dist_ckpt", state, engine.groups, DP_RESHARDABLE)
    resumed.load_checkpoint(str(saved))
    assert_they_go_on_alike(actor, resumed)


def test_the_optimizers_of_public_scripts_and_the_megatron_engines_checkpoints_resume(tmp_path):
    save_with_tokenizer(tmp_path / "model", "qwen3", num_hidden_layers=2)
    run_ranks(each_optimizer_resumes, 2, tmp_path, backend=None, timeout=300)


def test_verls_default_of_flash_attention_counts_as_auto_for_a_model_with_sinks():
    from megatron.core.transformer.enums import AttnBackend

    from pgkit.integrations.verl.settings import megatron_fields

    def backend(family, asked):
        engine = Mock(override_transformer_config={"attention_backend": asked})
        model = Mock(hf_config=tiny.config_of(family), mtp=Mock(enable=False))
        fields = megatron_fields(engine, model, torch.device("cpu"))
        return fields.get("attention_backend", AttnBackend.auto)

    assert backend("gpt_oss", "flash") is AttnBackend.auto
    assert backend("gpt_oss", "fused") is AttnBackend.fused
    assert backend("qwen3", "flash") is AttnBackend.flash
