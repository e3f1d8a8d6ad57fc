"""What verl's example scripts turn on, in verl's own worker, against transformers and PEFT."""

import copy
import importlib.util
import json
import math
import shutil
import sys
import threading
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file

from pgkit import ConfigError, hf
from pgkit.checkpoint.storage.writer import ChecksumWriter
from pgkit.models import host
from pgkit.testing import run_ranks
from tests.hf import tiny, tiny_vision
from tests.words import save_as_multimodal, save_tokenizer, save_with_tokenizer

if not importlib.util.find_spec("verl"):
    pytest.skip("runs on verl's lane", allow_module_level=True)

import pandas
from verl.utils import tensordict_utils
from verl.utils.metric import Metric

from tests.integrations import in_verl

ACTOR, MODEL = "actor_rollout_ref.actor", "actor_rollout_ref.model"
OFFLOAD = [f"{ACTOR}.megatron.{part}_offload=true" for part in ("param", "optimizer", "grad")]


@pytest.fixture(scope="module", autouse=True)
def ranks_fork_with_verl_imported():
    in_verl.start_forkserver()


def run(work, ranks, *arguments):
    return run_ranks(work, ranks, *arguments, backend=None, timeout=600)


def worker(folder, *overrides, role="actor", **layout):
    return in_verl.worker_of(in_verl.ppo_config(folder, list(overrides), **layout), role)


def weights_of(actor):
    return dict(actor.engine.get_per_tensor_param()[0])


def batch(actor, columns=None, media=None):
    data = in_verl.batch_for(actor, columns or in_verl.rollouts(), max_token_len_per_gpu=96)
    if media:
        own = media[actor.engine.get_data_parallel_rank() :: actor.engine.get_data_parallel_size()]
        tensordict_utils.assign_non_tensor_stack(data, "multi_modal_inputs", own)
    return data


def likelihood(model_output, data, dp_group):
    total = sum(each[:-1].sum() for each in model_output["log_probs"].unbind())
    return -total * dp_group.size() / 100, {}


def step(actor, data=None, loss=likelihood):
    with actor.engine.train_mode():
        output = actor.engine.train_batch(batch(actor) if data is None else data, loss)
    return output.get("metrics")


def likelihood_in_transformers(model, samples):
    total = 0
    for given in samples:
        scores = (model(**given, use_cache=False).logits[0, :-1] / 0.7).log_softmax(-1)
        total += scores.gather(1, given["input_ids"][0, 1:, None]).sum()
    return -total / 100


def texts():
    return [{"input_ids": ids[None]} for ids in in_verl.rollouts()["input_ids"]]


def step_in_torch(loss, parameters):
    """verl's defaults, and what `ppo_config` sets. Gives the gradient norm."""
    loss.backward()
    held = [p for p in parameters if p.grad is not None]
    norm = torch.nn.utils.clip_grad_norm_(held, 1.0).item()
    groups = [{"params": [p], "weight_decay": 0.01 * (p.dim() > 1)} for p in held]
    torch.optim.AdamW(groups, lr=1e-2, eps=1e-4).step()
    return norm


def noted_by_the_server():
    server = sys.modules["tests.integrations.verl_preload"]
    return server.WITH_VERL, server.ENGINES_MODULE


def test_importing_verl_loads_no_megatron_and_a_config_from_another_process_brings_the_engine():
    ((with_verl, engines_module),) = run(noted_by_the_server, 1)
    assert "pgkit.integrations.verl" in with_verl
    assert not [name for name in with_verl if name.startswith(("megatron", "verl.workers.engine"))]
    assert engines_module.startswith("pgkit")


def with_images():
    samples = tiny_vision.samples("qwen3_vl", 0)
    return [{key: value for key, value in each.items() if key != "labels"} for each in samples]


def train_on_images(folder):
    samples = with_images()
    columns = {"input_ids": [each["input_ids"][0] for each in samples]}
    media = [{k: v for k, v in each.items() if "pixel" in k or "grid" in k} for each in samples]
    actor = worker(folder, *OFFLOAD, cp=2)
    metrics = step(actor, batch(actor, columns, media))
    actor.save_checkpoint(str(folder / "saved"), global_step=1)
    resumed = worker(folder, f"{ACTOR}.freeze_vision_tower=true")
    step(resumed, batch(resumed, columns, media))
    with pytest.raises(ConfigError, match="'input_features'"):
        step(
            resumed, batch(resumed, columns, [{"input_features": torch.ones(n)} for n in range(4)])
        )
    with pytest.raises(ConfigError, match="has none in a critic"):
        worker(folder, role="critic")
    frozen, resumed = weights_of(resumed), worker(folder, *OFFLOAD)
    resumed.load_checkpoint(str(folder / "saved"))
    for each in (actor, resumed):
        step(each, batch(each, columns, media))
    torch.testing.assert_close(weights_of(resumed), weights_of(actor), atol=1e-4, rtol=0)
    with resumed.engine.eval_mode():
        resumed.engine.load_checkpoint(str(folder / "saved"))
        scored = resumed.engine.infer_batch(batch(resumed, columns, media))
    return metrics, frozen, list(scored["model_output"]["log_probs"].unbind()[0].clone())


def test_images_and_videos_train_resume_and_export_as_in_transformers(tmp_path):
    reference = tiny_vision.saved(tiny_vision.config_of("qwen3_vl"), tmp_path / "model")
    save_tokenizer(tmp_path / "model")
    metrics, frozen, scored = run(train_on_images, 2, tmp_path)[0]
    loss = likelihood_in_transformers(reference, with_images())
    assert metrics["grad_norm"] == pytest.approx(step_in_torch(loss, reference.parameters()), 1e-4)
    exported = tiny_vision.reload(tmp_path / "saved/model/huggingface")
    torch.testing.assert_close(exported.state_dict(), reference.state_dict(), atol=1e-4, rtol=0)
    expected = likelihood_in_transformers(exported, with_images()[:1]).item()
    assert -sum(scored[:-1]).item() / 100 == pytest.approx(expected, abs=1e-5)
    for name, before in tiny.stored(tmp_path / "model").items():
        assert frozen[name].equal(before) == ("visual" in name), name


def resume_text_alone(folder):
    with mock.patch("pgkit.integrations.verl.building.MULTIMODAL", {}):
        text = worker(folder)
    columns = in_verl.rollouts()
    columns["input_ids"][0][1:3] = tiny.VOCAB - 1  # the placeholder, which is text without an image
    step(text, batch(text, columns))
    text.save_checkpoint(str(folder / "saved"), global_step=1)
    (whole := worker(folder)).load_checkpoint(str(folder / "saved"))
    start = ["use_dist_checkpointing=true", f"dist_checkpointing_path={folder}/saved/pgkit"]
    started = worker(folder, *(f"{ACTOR}.megatron.{each}" for each in start))
    tiny.assert_same_bits(weights_of(started), weights_of(whole))
    with pytest.raises(ConfigError, match=r"'images' of .*pictured.* no vision tower in a critic"):
        worker(folder, f"data.train_files=[{folder}/pictured.parquet]", role="critic")
    worker(folder, f"data.train_files={folder}/plain.parquet", role="critic")
    norms = [step(each, batch(each, columns))["grad_norm"] for each in (whole, text)]
    assert norms[0] == pytest.approx(norms[1], 1e-5)
    found = dict(hf.iter_weights(whole.engine.model.language))
    torch.testing.assert_close(found, dict(hf.iter_weights(text.engine.model)))


def test_a_run_that_trained_the_text_part_alone_resumes_with_the_tower(tmp_path):
    save_as_multimodal(tmp_path / "model")
    for name, last in {"plain": None, "pictured": [{"bytes": b"an image"}]}.items():
        pandas.DataFrame({"images": [[]] * 99 + [last]}).to_parquet(tmp_path / f"{name}.parquet")
    run(resume_text_alone, 1, tmp_path)


def prediction_layer(model):
    """MiMo's, under the names in its files."""
    layer = copy.deepcopy(model.model.layers[0])
    for name in ("token", "hidden", "final"):
        setattr(layer, f"{name}_layernorm", copy.deepcopy(model.model.norm))
    layer.input_proj = torch.nn.Linear(64, 32, bias=False)
    return tiny.randomised(layer)


def prediction_loss(model, layer, *, detached):
    """Each token of a response is predicted from two tokens before it."""
    cut = torch.Tensor.detach if detached else torch.Tensor.clone
    losses, columns = [], in_verl.rollouts()
    for ids, response in zip(columns["input_ids"], columns["responses"], strict=True):
        hidden = cut(model.model(ids[None], use_cache=False).last_hidden_state[:, :-2])
        embedded = cut(model.model.embed_tokens(ids[None, 1:-1]))
        both = [layer.hidden_layernorm(hidden), layer.token_layernorm(embedded)]
        mixed, length = layer.input_proj(torch.cat(both, -1)), len(ids) - 2
        turns = model.model.rotary_emb(mixed, torch.arange(length)[None])
        mask = torch.full((1, 1, length, length), -math.inf).triu(1)
        output = layer.final_layernorm(layer(mixed, mask, position_embeddings=turns))
        logits = output[0] @ cut(model.lm_head.weight).T
        each = torch.nn.functional.cross_entropy(logits, ids[2:], reduction="none")
        losses.append(each[-len(response) :])
    return torch.cat(losses).mean()


PREDICTING = {
    "joint": (["enable_train=true"], {"pp": 2}),
    "detached": (["enable_train=true", "detach_encoder=true"], {"tp": 2}),
    "kept": ([], {}),
}


def predict(folder):
    import transformers

    kind = type("MiMoConfig", (transformers.Qwen2Config,), {"model_type": "mimo"})
    transformers.AutoConfig.register("mimo", kind)  # its makers ship this class with the model
    found = {}
    for name, (own, layout) in PREDICTING.items():
        settings = ["enable=true", "mtp_loss_scaling_factor=0.3", *own]
        actor = worker(folder, *(f"{MODEL}.mtp.{each}" for each in settings), **layout)
        found[name] = step(actor), weights_of(actor)
    return found


def test_multi_token_prediction_is_trained_detached_or_only_kept(tmp_path):
    fields = {"num_hidden_layers": 2, "use_sliding_window": False, "tie_word_embeddings": False}
    start = save_with_tokenizer(folder := tmp_path / "model", "qwen2", **fields)
    start.model.mtp_layers = torch.nn.ModuleList([prediction_layer(start)])
    save_file(start.state_dict(), folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config |= {"model_type": "mimo", "architectures": ["MiMoForCausalLM"]}
    (folder / "config.json").write_text(json.dumps(config | {"num_nextn_predict_layers": 1}))
    first, last = run(predict, 2, tmp_path)
    for name, (metrics, weights) in (first | {"joint": last["joint"]}).items():
        model = copy.deepcopy(start)
        loss = likelihood_in_transformers(model, texts())
        if name != "kept":
            own = prediction_loss(model, model.model.mtp_layers[0], detached=name == "detached")
            assert metrics["mtp_losses/mtp_loss"] == [pytest.approx(own.item(), 1e-5)]
            loss = loss + 0.3 * own
        assert metrics["grad_norm"] == pytest.approx(step_in_torch(loss, model.parameters()), 1e-4)
        torch.testing.assert_close(weights, dict(model.state_dict()), atol=1e-4, rtol=0)


def freeze_routers(folder):
    kernels = ["apply_rope_fusion=true", "moe_permute_fusion=true", "moe_enable_deepep=true"]
    kernels += ["gradient_accumulation_fusion=true", "moe_token_dispatcher_type=flex"]
    own = [f"override_transformer_config.{each}" for each in kernels]
    own += ["override_mcore_model_config.moe_config.freeze_moe_router=true"]
    actor = worker(folder, *(f"+{ACTOR}.megatron.{each}" for each in own), tp=2, ep=2)
    metrics = step(actor)
    with actor.engine.eval_mode():
        hf.save_pretrained(actor.engine.model, folder / "trained", progress=False)
    return metrics


def test_routers_freeze_and_absent_kernels_change_nothing(tmp_path):
    model = tiny.with_eager_experts(save_with_tokenizer(tmp_path / "model", "qwen2_moe"))
    metrics = run(freeze_routers, 2, tmp_path)[0]
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not name.endswith((".gate.weight", "shared_expert_gate.weight")))
    norm = step_in_torch(likelihood_in_transformers(model, texts()), model.parameters())
    assert metrics["grad_norm"] == pytest.approx(norm, 1e-4)
    trained = tiny.reload(tmp_path / "trained").state_dict()
    torch.testing.assert_close(trained, model.state_dict(), atol=1e-4, rtol=0)


def adapt_as_bridge(folder):
    def adapted(*settings):
        own = (f"{MODEL}.lora.{each}" for each in ("rank=8", "alpha=24", "merge=true", *settings))
        actor = worker(folder, *own)
        return actor, dict(hf.iter_weights(actor.engine.model, merge_lora=False))

    actor, first = adapted()
    hf.save_pretrained(actor.engine.model, folder / "adapter", progress=False)
    some = "target_modules=['*.layers.1.*.linear_qkv',linear_k]"
    others = adapted(some, "type=canonical_lora", "lora_A_init_method=kaiming")[1]
    return first, others, step(actor)["grad_norm"]


def test_bridges_lora_settings_give_pefts_adapters(tmp_path):
    import peft

    base = save_with_tokenizer(tmp_path / "model", "qwen3_moe", num_hidden_layers=2)
    ((first, others, norm),) = run(adapt_as_bridge, 1, tmp_path)
    model = peft.PeftModel.from_pretrained(
        tiny.with_eager_experts(base), tmp_path / "adapter", is_trainable=True
    )
    assert (model.peft_config["default"].r, model.peft_config["default"].lora_alpha) == (8, 24)
    loss = likelihood_in_transformers(model, texts())
    assert norm == pytest.approx(step_in_torch(loss, model.parameters()), 1e-4)
    adapted = {name.split(".")[6] for name in first}
    dense = {f"{each}_proj" for each in ("q", "k", "v", "o", "gate", "up", "down")}
    assert adapted == {*dense, "experts"}  # and no router
    drawn = [v.flatten() for k, v in first.items() if "lora_A" in k and v.shape[1] == 32]
    assert torch.cat(drawn).std() == pytest.approx(math.sqrt(2 / (8 + 32)), 0.05)
    named = {(name.split(".")[4], name.split(".")[6]) for name in others}
    assert named == {("0", "k_proj"), *(("1", f"{each}_proj") for each in "qkv")}
    assert 0 < max(each.abs().max() for each in others.values()) <= 32**-0.5


def extremes(model_output, data, dp_group):
    longest = float(data["input_ids"].offsets().diff().max())
    metrics = {"a": Metric("max", longest), "b_min": Metric("mean", longest), "c": longest}
    return likelihood(model_output, data, dp_group)[0], metrics


def offload_and_report(folder):
    actor, plain, copied = worker(folder, *OFFLOAD), worker(folder), []
    stock = host.host_copy
    with mock.patch.object(host, "host_copy", lambda t, c: copied.append(t.nbytes) or stock(t, c)):
        for pending in (False, True):
            with actor.engine.train_mode(disable_auto_offload=True):
                buffer = actor.engine.module[0].buffers[0]
                size = buffer.param_data.nbytes
            if pending:
                actor.engine.forward_backward_batch(batch(actor), likelihood)
            copied.clear()
            actor.engine.to("cpu", optimizer=False)
            assert (copied.count(size), buffer.grad_data.numel()) == (1 + pending, 0)
    with actor.engine.train_mode():
        assert actor.engine.optimizer_step() == step(plain)["grad_norm"]
    assert step(actor) == step(plain)

    columns = in_verl.rollouts()
    lengths = list(map(len, columns["input_ids"]))
    for length, mask in zip(lengths, columns["loss_mask"], strict=True):
        mask *= length != max(lengths)
    data = in_verl.batch_for(plain, columns, use_dynamic_bsz=False, micro_batch_size_per_gpu=1)
    metrics = step(plain, data, extremes)
    assert metrics["a"].aggregate() == max(length for length in lengths if length < max(lengths))
    assert metrics["b_min"].aggregate() == min(lengths)
    assert metrics["c"] == lengths[torch.distributed.get_rank() :: 2]


def test_offload_copies_only_pending_gradients_and_extremes_cover_the_batch(tmp_path):
    save_with_tokenizer(tmp_path / "model", "qwen3", num_hidden_layers=1)
    run(offload_and_report, 2, tmp_path)


def save_in_the_background(folder):
    settings = [f"{role}.checkpoint.async_save=true" for role in (ACTOR, "critic")]
    settings += [f"{role}.optim.total_training_steps=3" for role in (ACTOR, "critic")]
    actor, critic = (worker(folder, *settings, role=role) for role in ("actor", "critic"))
    tracker, stock = folder / "latest_checkpointed_iteration.txt", ChecksumWriter.write_parts
    disk_is_ready = threading.Event()

    def save(role, number):
        path = folder / f"global_step_{number}" / ("actor" if role is actor else "critic")
        role.save_checkpoint(str(path), global_step=number, max_ckpt_to_keep=1)
        return path

    def slowly(*arguments):
        assert disk_is_ready.wait(300)
        return stock(*arguments)

    with mock.patch.object(ChecksumWriter, "write_parts", slowly):
        first = save(actor, 1)
        expected = step(actor)
        assert not (first / "ckpt_contents.json").exists()
        disk_is_ready.set()
        actor.load_checkpoint(str(first))
    assert step(actor) == expected
    assert not tracker.exists()  # the critic has yet to save
    save(critic, 1)
    critic.engine.saver.wait()
    save(actor, 2)
    actor.engine.saver.wait()
    assert (tracker.read_text(), first.exists()) == ("1", True)
    with mock.patch.object(ChecksumWriter, "write_parts", side_effect=OSError("the disk is full")):
        save(critic, 2)
        with pytest.raises(Exception, match="the disk is full"):
            save(critic, 3)
    assert tracker.read_text() == "1"
    for _ in range(2):  # the second time, the folder has the critic of an earlier try
        tracker.write_text("1")
        save(actor, 3)  # nobody waits for the last step's
        assert (tracker.read_text(), first.exists()) == ("1", True)
        save(critic, 3)
        assert tracker.read_text() == "3"
    actor.engine.lr_scheduler_step()
    assert not first.exists()


def test_async_save_trains_on_and_tracks_only_what_both_roles_have_finished(tmp_path):
    save_with_tokenizer(tmp_path / "model", "qwen3", num_hidden_layers=1)
    run(save_in_the_background, 1, tmp_path)


def sft_on_a_disk_that_fails(folder, settings):
    stock = ChecksumWriter.write_parts

    def write(writer, parts):
        if "global_step_2" in writer.path.parts:
            raise OSError("the disk is full")
        return stock(writer, parts)

    with (
        mock.patch.object(ChecksumWriter, "write_parts", write),
        pytest.raises(Exception, match="full"),
    ):
        in_verl.run_sft(folder, "run", settings)


def test_sft_resumes_from_the_last_whole_save_though_its_tracker_names_a_later_one(tmp_path):
    save_with_tokenizer(tmp_path / "model", "qwen3", num_hidden_layers=1)
    said = ([{"role": r, "content": str(n**3)} for r in ("user", "assistant")] for n in range(32))
    pandas.DataFrame({"messages": list(said)}).to_parquet(tmp_path / "data.parquet")
    settings = ["trainer.total_epochs=1", "trainer.save_freq=1", "trainer.max_ckpt_to_keep=1"]
    settings += ["+checkpoint.async_save=true", "optim.lr='1e-2'", "optim.lr_warmup_steps='2'"]
    run(sft_on_a_disk_that_fails, 1, tmp_path, settings)
    assert (tmp_path / "run/latest_checkpointed_iteration.txt").read_text() == "2"
    before = in_verl.logged(tmp_path, "run")
    run(in_verl.run_sft, 1, tmp_path, "run", settings)
    after = in_verl.logged(tmp_path, "run")
    assert (list(after), after[2], after[3]) == ([2, 3, 4], before[2], before[3])
    assert [each.name for each in sorted(tmp_path.glob("run/global_step_[2-4]"))] == [
        "global_step_4"
    ]


def load_a_cluttered_folder(folder):
    lora = [f"{MODEL}.lora_rank=2", f"{MODEL}.lora.merge=true"]
    found = [weights_of(worker(folder, *own)) for own in ([], lora)]
    with pytest.raises(ConfigError, match="the rollout's base would lack"):
        worker(folder, lora[0])
    critic = dict(hf.iter_weights(worker(folder, role="critic").engine.model))
    assert all(each.equal(found[0][name]) for name, each in critic.items() if "_proj" in name)
    same = shutil.copytree(folder / "model", folder / "copy")
    resumed = worker(folder, *lora, f"{MODEL}.lora_adapter_path={same}")
    with pytest.raises(ConfigError, match="holds an adapter"):
        hf.from_pretrained(folder / "model", groups=resumed.engine.groups)
    return [*found, weights_of(resumed)]


def test_spare_tensors_two_sets_of_weights_and_an_adapter_load_as_in_transformers(tmp_path):
    import peft

    model = save_with_tokenizer(folder := tmp_path / "model", "qwen3", num_hidden_layers=1)
    stored = tiny.stored(folder)
    save_file(stored | {"v_head.weight": torch.ones(3)}, folder / "model.safetensors")
    save_file({name: each + 1 for name, each in stored.items()}, folder / "older.safetensors")
    index = {"metadata": {}, "weight_map": dict.fromkeys(stored, "older.safetensors")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    config = peft.LoraConfig(r=4, target_modules=["k_proj", "up_proj"], init_lora_weights=False)
    (adapted := peft.get_peft_model(model, config)).save_pretrained(folder)
    merged, ids = adapted.merge_and_unload(), torch.arange(8)[None]
    torch.testing.assert_close(type(merged).from_pretrained(folder)(ids).logits, merged(ids).logits)
    for found in run(load_a_cluttered_folder, 1, tmp_path)[0]:
        torch.testing.assert_close(found, {name: merged.state_dict()[name] for name in stored})


def loaded(folder):
    return weights_of(worker(folder, tp=2))


def test_pickled_files_load_and_keep_an_output_layer_that_the_config_ties(tmp_path):
    model = save_with_tokenizer(folder := tmp_path / "model", "mistral", tie_word_embeddings=False)
    (folder / "model.safetensors").unlink()
    torch.save(model.state_dict(), folder / "pytorch_model.bin")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": True}))
    expected = dict(type(model).from_pretrained(folder).state_dict())
    assert not expected["lm_head.weight"].equal(expected["model.embed_tokens.weight"])
    tiny.assert_same_bits(run(loaded, 2, tmp_path)[0], expected)
