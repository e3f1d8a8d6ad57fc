"""`use_prefix_grouper`, against the same engine without it."""

import contextlib
import dataclasses
import functools
import importlib.util
import pickle
import random
from types import SimpleNamespace

import pytest
import torch

from pgkit import ConfigError, training
from pgkit.testing import run_ranks
from pgkit.upstream.megatron.wrappers import inner_optimizers
from tests.hf import tiny, tiny_vision
from tests.words import save_tokenizer, save_with_tokenizer

if not importlib.util.find_spec("verl"):
    pytest.skip("runs on verl's lane", allow_module_level=True)

from omegaconf import open_dict
from verl.utils import tensordict_utils
from verl.workers.utils import losses

from tests.integrations import in_verl

ACTOR = "actor_rollout_ref.actor"
SHARING = f"{ACTOR}.use_prefix_grouper=True"
PROMPT, BUDGET = 12, 32
FIXED = {"use_dynamic_bsz": False, "micro_batch_size_per_gpu": 3}


def answers(prompts):
    """An answer to each of these prompts, which are given by number."""
    draw = torch.Generator().manual_seed(0)
    texts = torch.randint(tiny.VOCAB, (max(prompts) + 1, PROMPT), generator=draw)
    texts[:, 0] = torch.arange(len(texts))
    responses = [torch.arange(n, n + 2 + 3 * n % 5) for n in range(len(prompts))]
    columns = {"prompts": list(texts[prompts]), "responses": responses}
    columns["input_ids"] = list(map(torch.cat, zip(*columns.values(), strict=True)))
    for name in ("response_mask", "loss_mask"):
        columns[name] = list(map(torch.ones_like, responses))
    for name in ("advantages", "returns", "values", "old_log_probs", "ref_log_prob"):
        columns[name] = [torch.randn(len(each), generator=draw) for each in responses]
    for name in ("old_log_probs", "ref_log_prob"):
        columns[name] = [each - 5 for each in columns[name]]
    return columns


def observed(worker, data, loss=None):
    """The outputs, the loss and the gradients, and the tokens in each pass through the model."""
    engine, passes = worker.engine, []
    layer = training.unwrap_model(engine.module)[0].decoder.final_layernorm
    hook = layer.register_forward_hook(lambda _, given, __: passes.append(given[0].size(0)))
    with engine.train_mode() if loss else engine.eval_mode():
        output = engine.forward_backward_batch(data, loss, forward_only=not loss)
        # A sample's last token has no label.
        found = {k: [one[:-1] for one in v.unbind()] for k, v in output["model_output"].items()}
        if loss:
            trained = (p for chunk in engine.module for p in chunk.parameters() if p.requires_grad)
            found |= {"loss": sum(output["loss"]), "grads": [p.main_grad.clone() for p in trained]}
    hook.remove()
    return found, passes


def compared(pair, columns, loss=None, media=None, **settings):
    """The tokens of each pass, without sharing and with it."""
    settings = {"max_token_len_per_gpu": BUDGET, "calculate_entropy": True} | settings
    data = in_verl.batch_for(pair[0], columns, **settings)
    data["temperature"] = torch.linspace(0.5, 1, len(data))
    if media:
        tensordict_utils.assign_non_tensor_stack(data, "multi_modal_inputs", media)
    (expected, before), (found, after) = (observed(each, data.copy(), loss) for each in pair)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    return before, after


def pair_of(config, role):
    """Without the setting, and with it."""
    without = pickle.loads(pickle.dumps(config))  # much faster than its deepcopy
    without.actor_rollout_ref.actor.use_prefix_grouper = False
    return [in_verl.worker_of(each, role) for each in (without, config)]


def loss_with(actor, **fields):
    config = dataclasses.replace(actor.loss_fn.keywords["config"], **fields)
    return functools.partial(losses.ppo_loss, config=config)


def share_text(folder):
    config = in_verl.ppo_config(folder, [SHARING, f"{ACTOR}.megatron.router_replay.mode=R3"])
    actors, columns = pair_of(config, "actor"), answers([0, 1] * 3)
    once = 2 * PROMPT + sum(map(len, columns["responses"]))

    def assert_shared(pair, loss=None, **settings):
        before, after = compared(pair, columns, loss, **settings)
        assert (sum(before), sum(after), len(after)) == (once + 4 * PROMPT, once, 2)

    assert_shared(actors)
    assert_shared(pair_of(config, "ref"))
    assert_shared(critics := pair_of(config, "critic"), critics[0].loss_fn)
    assert_shared(actors, actors[0].loss_fn, **FIXED)
    for mode in ("token-mean", "token-sum", "seq-mean-token-sum", "seq-mean-token-mean"):
        assert_shared(actors, loss_with(actors[0], loss_agg_mode=mode))
    normed = {"loss_agg_mode": "seq-mean-token-sum-norm"}
    assert_shared(actors, loss_with(actors[0], **normed, loss_scale_factor=6))
    # These losses depend on which samples are in a microbatch.
    geometric = dataclasses.replace(
        actors[0].loss_fn.keywords["config"].policy_loss, loss_mode="geo_mean"
    )
    for fields in (normed, {"policy_loss": geometric}):
        loss = loss_with(actors[0], **fields)
        before, after = compared(actors, columns, loss, max_token_len_per_gpu=2 * BUDGET)
        assert sum(after) < sum(before)

    # A rollout engine lists a token's experts in any order, and none for the last token.
    model = actors[0].engine.module[0].config
    choices = torch.arange(model.moe_router_topk).expand(model.num_layers, -1)
    columns["routed_experts"] = [
        (ids[:, None, None] + choices.roll(n // 2, 1)) % model.num_moe_experts
        for n, ids in enumerate(columns["input_ids"])
    ]
    assert_shared(actors, actors[0].loss_fn, enable_routing_replay=True)
    for n, routes in enumerate(columns["routed_experts"]):  # now the prompts part at once
        routes[0] = (routes[0] + n // 2) % model.num_moe_experts
    before, after = compared(actors, columns, enable_routing_replay=True)
    assert sum(after) == sum(before)
    assert max(after) <= BUDGET

    with pytest.raises(ConfigError, match="tokens, and verl's token budget"):
        observed(actors[1], in_verl.batch_for(actors[1], columns, max_token_len_per_gpu=PROMPT))

    # For a model that cannot share, every copy of a token counts against the budget.
    with open_dict(fields := config.actor_rollout_ref.actor.megatron.override_transformer_config):
        fields.moe_expert_capacity_factor = 8.0
    unable = in_verl.worker_of(config, "actor")
    _, passes = observed(unable, in_verl.batch_for(unable, columns, max_token_len_per_gpu=BUDGET))
    assert max(passes) <= BUDGET


def share_images(folder):
    config = in_verl.ppo_config(folder, [SHARING])
    sample = tiny_vision.samples("qwen3_vl", 0)[0]
    prompt = sample["input_ids"][0]
    media = [{key: sample[key].clone() for key in ("pixel_values", "image_grid_thw")}] * 4
    media[1::2] = [media[0] | {"pixel_values": -media[0]["pixel_values"]}] * 2
    columns = answers([0] * 4) | {"prompts": [prompt] * 4}
    columns["input_ids"] = [torch.cat([prompt, each]) for each in columns["responses"]]
    actors, budget = pair_of(config, "actor"), len(prompt) + 12
    before, after = compared(
        actors, columns, actors[0].loss_fn, media, max_token_len_per_gpu=budget
    )
    assert (sum(before) - sum(after), len(after)) == (2 * len(prompt), 2)


def over_ranks(worker, columns, **settings):
    """This rank's outputs and reduced gradients, and the tokens that all ranks have computed."""
    engine, tokens = worker.engine, torch.zeros((), dtype=torch.long)
    trains = not engine.engine_config.forward_only
    data = in_verl.batch_for(worker, columns, calculate_entropy=True, **settings)
    layer = training.unwrap_model(engine.module)[-1].decoder.final_layernorm

    def count(_, given):
        tokens.add_(given[0].size(0))

    with (
        layer.register_forward_pre_hook(count) if layer else contextlib.nullcontext(),
        engine.train_mode() if trains else engine.eval_mode(),
    ):
        output = engine.forward_backward_batch(data, worker.loss_fn if trains else None, not trains)
        outputs = output.get("model_output", {})
        found = {k: [one[:-1] for one in v.unbind()] for k, v in outputs.items()}
        if trains:
            found |= {"loss": sum(output.get("loss", [])), "norm": engine.optimizer_step()}
            inners = inner_optimizers(engine.optimizer)
            found["grads"] = [p.grad.clone() for inner in inners for p in inner.get_parameters()]
    torch.distributed.all_reduce(tokens)
    return found, int(tokens)


def layers_for(layout):
    return 4 if "vpp" in layout else 2


def share_under(folder, layouts):
    columns = answers([0, 1] * 3)
    once = 2 * PROMPT + sum(map(len, columns["responses"]))
    for layout in layouts:
        config = in_verl.ppo_config(folder / str(layers_for(layout)), [SHARING], **layout)
        for role in ("actor", "ref", "critic"):
            pair = pair_of(config, role)
            engine = pair[1].engine
            assert {axis: getattr(engine.groups.layout, axis) for axis in layout} == layout
            assert engine.module[0].config.sequence_parallel == ("tp" in layout)
            budget = {"max_token_len_per_gpu": BUDGET // layout.get("cp", 1)}
            (expected, before), (found, after) = (
                over_ranks(each, columns, **budget) for each in pair
            )
            assert ("grads" in found) == (role != "ref")
            torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
            assert once <= after < once + PROMPT  # rows are padded
            assert before >= once + 4 * PROMPT


@pytest.fixture(scope="module", autouse=True)
def ranks_fork_with_verl_imported():
    in_verl.start_forkserver()


def test_all_roles_compute_a_prompt_once_and_give_the_unshared_results(tmp_path):
    fields = {"num_hidden_layers": 2, "mlp_only_layers": []}
    save_with_tokenizer(tmp_path / "model", "qwen3_moe", **fields)
    run_ranks(share_text, 1, tmp_path, backend=None, timeout=600)


def test_so_they_do_under_tp_cp_and_vpp(tmp_path):
    layouts = [{"tp": 2}, {"cp": 2}, {"pp": 2, "vpp": 2}]
    for layers in set(map(layers_for, layouts)):  # only the last has experts
        fields = {"num_hidden_layers": layers, "mlp_only_layers": list(range(layers - 1))}
        save_with_tokenizer(tmp_path / f"{layers}/model", "qwen3_moe", **fields)
    run_ranks(share_under, 2, tmp_path, layouts, backend=None, timeout=600)


def test_answers_share_a_prompt_only_with_those_that_have_the_same_images(tmp_path):
    tiny_vision.saved(tiny_vision.config_of("qwen3_vl"), tmp_path / "model")
    save_tokenizer(tmp_path / "model")
    run_ranks(share_images, 1, tmp_path, backend=None, timeout=600)


def replicas_of_prompts(config, counts):
    """For each prompt, those of four replicas to which verl's default trainer sends its answers."""
    from transfer_queue import KVBatchMeta
    from verl.trainer.ppo.v1 import PPOTrainer

    draw = random.Random(0)
    keys = [f"{prompt}_{n}_0" for prompt, count in enumerate(counts) for n in range(count)]
    draw.shuffle(keys)
    tags = [{"prompt_len": 50, "seq_len": 50 + draw.randint(1, 30)} for _ in keys]
    trainer = SimpleNamespace(
        config=config,
        actor_rollout_wg=SimpleNamespace(_dispatch_info={"actor": [0, 1, 2, 3]}),
        tokenizer=SimpleNamespace(eos_token_id=0),
        _get_required_batch_multiple=lambda replicas: replicas,
    )
    batch = KVBatchMeta(keys=list(keys), tags=tags, partition_id="train")
    dealt = PPOTrainer._balance_batch(trainer, batch, metrics={}).keys
    assert sorted(dealt) == sorted(keys)
    found = [set() for _ in counts]
    for place, key in enumerate(dealt):
        found[int(key.partition("_")[0])].add(place * 4 // len(dealt))
    return list(map(len, found))


def test_verls_default_trainer_keeps_a_prompts_answers_on_one_replica():
    config = in_verl.composed("ppo_trainer", ["model_engine=pgkit", SHARING])
    assert replicas_of_prompts(config, [4] * 8) == [1] * 8
    assert replicas_of_prompts(config, [1, 9, 3, 5, 4, 2]) == [1, 2, 1, 1, 1, 1]
    config.actor_rollout_ref.actor.use_prefix_grouper = False
    assert min(replicas_of_prompts(config, [4] * 8)) > 1
