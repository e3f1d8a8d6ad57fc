"""Critics and reward models against transformers."""

import functools

import pytest
import torch

from pgkit import ConfigError, Layout, ProcessGroupCollection, hf, training
from pgkit.testing import run_ranks
from tests.hf import oracle, tiny
from tests.models import own_share

load = functools.partial(hf.from_pretrained, progress=False)
QUIET = {"attention_dropout": 0.0, "classifier_dropout": 0.0}


def squared(values, microbatch):
    return (
        values.view(*microbatch["labels"].shape, -1).sum(-1) - microbatch["labels"] / 50
    ).square()


def train_a_head(layout, folder, options):
    with ProcessGroupCollection.create(layout, timeout=60) as groups:
        groups.rng.seed(3)
        model = load(folder / "source", groups=groups, **options)
        hf.save_pretrained(model, folder / "start", progress=False)
        values = training.compute_log_probs(model, [{"input_ids": tiny.BATCH["input_ids"]}])[0]
        optimizer = training.get_optimizer(model, oracle.ADAMW | {"max_grad_norm": oracle.MAX_NORM})
        with pytest.raises(ConfigError, match="Pass loss_fn"):
            training.train_step(model, optimizer, [tiny.BATCH])
        batches = (own_share(oracle.batch(step), groups) for step in range(3))
        steps = [training.train_step(model, optimizer, each, loss_fn=squared) for each in batches]
        hf.save_pretrained(model, folder / "trained", progress=False)
    return values, [(step.loss, step.grad_norm) for step in steps]


def loss_by_token(model, step):
    pairs = zip(oracle.outputs(model, step), oracle.batch(step), strict=True)
    return torch.cat([squared(*pair).flatten() for pair in pairs]).mean()


def reloaded(kind, folder):
    import transformers

    builder = getattr(transformers, f"AutoModelFor{kind}")
    model, report = builder.from_pretrained(
        folder, output_loading_info=True, attn_implementation="eager"
    )
    assert not any(report.values()), report
    return model


SPLIT = {"megatron_config": {"sequence_parallel": True}}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "kind", "layout", "options"),
    [
        pytest.param("qwen3", "CausalLM", Layout(tp=2, pp=2), SPLIT, marks=pytest.mark.newest),
        ("qwen2", "CausalLM", Layout(tp=2, cp=2), {}),
        ("llama", "TokenClassification", Layout(4, pp=2, vpp=2), {}),
    ],
    ids=["a tied critic", "an untied critic", "three labels"],
)
def test_a_head_by_token_trains_and_exports(family, kind, layout, options, tmp_path):
    tiny.reference(family, kind, num_labels=3 if "Token" in kind else 2, **QUIET).save_pretrained(
        tmp_path / "source"
    )
    options = options | ({} if "Token" in kind else {"head": "value"})
    ranks = run_ranks(train_a_head, 4, layout, tmp_path, options)
    start, source = tiny.stored(tmp_path / "start"), tiny.stored(tmp_path / "source")
    source.pop("lm_head.weight", None)
    tiny.assert_same_bits({name: start[name] for name in source}, source)
    reference = reloaded("TokenClassification", tmp_path / "start")
    expected = (
        tiny.expected_logits(reference).squeeze(-1),
        oracle.three_steps(reference, loss_by_token),
    )
    torch.testing.assert_close(ranks, [expected] * 4, atol=1e-4, rtol=1e-5)
    trained = reloaded("TokenClassification", tmp_path / "trained").state_dict()
    torch.testing.assert_close(trained, reference.state_dict(), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "adapted", [False, True], ids=["whole", "as an adapter of a language model"]
)
def test_a_reward_model_scores_a_sequence_at_its_last_token(adapted, tmp_path):
    import peft

    ids = tiny.BATCH["input_ids"]
    fields = QUIET | {"num_labels": 1, "pad_token_id": int(ids[0, -1])}
    reference, options = tiny.reference("mistral", "SequenceClassification", **fields), {}
    reference.save_pretrained(tmp_path / "source")
    if adapted:
        language = tiny.reference("mistral", **QUIET)
        language.model.load_state_dict(reference.model.state_dict())
        language.save_pretrained(tmp_path / "source")
        lora = peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False)
        (reference := peft.get_peft_model(reference, lora)).save_pretrained(tmp_path / "adapter")
        options = {"lora": tmp_path / "adapter"}
    for values, _ in run_ranks(train_a_head, 2, Layout(tp=2), tmp_path, options):
        last = ((ids != fields["pad_token_id"]) * torch.arange(ids.size(1))).argmax(1, keepdim=True)
        torch.testing.assert_close(
            values.cpu().gather(1, last), tiny.expected_logits(reference), atol=1e-4, rtol=0
        )
    start, trained = tiny.stored(tmp_path / "start"), tiny.stored(tmp_path / "trained")
    tiny.assert_same_bits(start, tiny.stored(tmp_path / ("adapter" if adapted else "source")))
    assert not any(trained[name].equal(start[name]) for name in start)
    if not adapted:
        assert reloaded("SequenceClassification", tmp_path / "trained").score.weight.equal(
            trained["score.weight"]
        )


def new_heads(source):
    heads = []
    for layout, seed in ((Layout(tp=2), 3), (Layout(pp=2), 3), (Layout(pp=2), 4)):
        with ProcessGroupCollection.create(layout) as groups:
            groups.rng.seed(seed)
            model = load(source, groups=groups, head="value")
            heads.append(dict(hf.iter_weights(model))["score.weight"])
    return heads


def test_one_seed_gives_one_head(tmp_path):
    tiny.reference("qwen3").save_pretrained(tmp_path)
    for first, same_seed, other_seed in run_ranks(new_heads, 2, tmp_path):
        assert first.equal(same_seed)
        assert not first.equal(other_seed)
