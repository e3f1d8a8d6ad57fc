"""A language model with an encoder, held to plain torch in one process."""

import itertools
import math
from unittest import mock

import attrs
import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from pgkit import (
    ConfigError,
    GroupError,
    Layout,
    ModuleGroups,
    ProcessGroupCollection,
    hf,
    training,
)
from pgkit.checkpoint import CheckpointError, load_checkpoint, save_checkpoint
from pgkit.reshard import Resharder
from pgkit.training import Encoder, Media, MultimodalModel, train_step
from pgkit.training.parts import crossing
from pgkit.training.parts.plan import spread
from pgkit.witness import install_witness
from tests.hf import tiny
from tests.models import BF16, DROPOUT, MOE, OVERLAP, provider, tiny_config
from tests.parts import (
    ADAM,
    IMAGE,
    MEDIA,
    Plain,
    Tower,
    assert_close,
    assert_trains_as,
    batch_of,
    build,
    samples_of,
    train,
    whole_weights,
)

SHARED = {"vision": Layout(4), "language": Layout(4, tp=2, pp=2)}
APART = {"vision": Layout(2), "language": Layout(pp=2, ranks=[2, 3])}
OVERLAPPING = {"vision": Layout(ranks=[3, 0, 1]), "language": Layout(ranks=[2, 1])}
RECOMPUTE = {"recompute_granularity": "full", "recompute_method": "uniform"}
CASES = {
    "tp2-pp2": (SHARED, {}),
    "cp2": ({"vision": Layout(4), "language": Layout(4, cp=2)}, {"ddp": OVERLAP}),
    "apart": (APART, {"ddp": {"use_distributed_optimizer": False}}),
    "overlapping": (OVERLAPPING, {"calculate_per_token_loss": True}),
    "one-collection": (
        Layout(4, tp=2, pp=2, vpp=2),
        {"sequence_parallel": False, "recompute_num_layers": 1, **RECOMPUTE},
    ),
}


def create(layouts):
    kind = ProcessGroupCollection if isinstance(layouts, Layout) else ModuleGroups
    return kind.create(layouts, timeout=120)


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    "case",
    [pytest.param(case, marks=[pytest.mark.newest] * ("-" in case)) for case in CASES],
)
def test_it_equals_plain_torch(case):
    layouts, options = CASES[case]
    with create(layouts) as groups:
        model, optimizer = build(groups, **options)
        plain = Plain(whole_weights(model))
        wanted = plain.train(range(4))
        assert min(norm for _, norm, _ in wanted) > 0.5  # every step is clipped
        assert_close(train(model, optimizer, range(4)), wanted)
        assert_close(whole_weights(model), plain.weights)

        batch = batch_of(0, model)
        values = training.unpack(training.compute_log_probs(model, batch), batch, groups=groups)
        assert_close([each.cpu() for each in values], list(map(plain.log_probs, samples_of(0))))


@pytest.mark.ranks(4)
def test_the_halves_and_unpacked_rows_equal_plain_torch():
    def rows(samples):
        """As a processor gives a batch: padded, with all images in one list."""
        pad = torch.nn.utils.rnn.pad_sequence
        ids, labels = ([each[key] for each in samples] for key in ("input_ids", "labels"))
        return {
            "input_ids": pad(ids, True, IMAGE),
            "labels": pad(labels, True, -100),
            "attention_mask": pad(list(map(torch.ones_like, ids)), True),
            "patches": [image for each in samples for image in each.get("patches", [])],
        }

    with create(OVERLAPPING) as groups:
        model, optimizer = build(groups)
        plain = Plain(whole_weights(model))
        samples = [each for each in samples_of(0) if "video_grid_thw" not in each]
        own = [rows(samples)] if dist.get_rank() == 1 else []  # the other replica has nothing
        first = training.forward_backward(model, optimizer, own)
        second = training.forward_backward(model, optimizer, batch_of(1, model))
        with pytest.raises(ConfigError, match="would discard the pending"):
            train_step(model, optimizer, own)
        norm = training.optimizer_step(model, optimizer).grad_norm
        wanted = plain.add(samples)[0], plain.add(samples_of(1))[0], plain.update()
        assert_close((first.loss, second.loss, norm), wanted)
        assert_close(whole_weights(model), plain.weights)
        with pytest.raises(ConfigError, match="No gradients are pending"):
            training.optimizer_step(model, optimizer)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("trained", ["language", "head"])
def test_frozen_parts_stay_as_they_are(trained, tmp_path):
    def is_frozen(key):
        return key.startswith("encoders") if trained == "language" else "vision.head" not in key

    def freeze(chunks, tower):
        for module in [tower] if trained == "language" else [*chunks, tower.stem]:
            module.requires_grad_(False)

    with create(APART) as groups:
        model, optimizer = build(groups, change=freeze)
        plain = Plain(whole_weights(model), is_frozen)
        assert_trains_as(plain, model, optimizer, range(2))
        save_checkpoint(tmp_path, 2, model, optimizer, training.get_scheduler(optimizer))
        assert load_checkpoint(tmp_path, model, optimizer).optimizer_restored
        assert_trains_as(plain, model, optimizer, [2])


@pytest.mark.ranks(4)
def test_rows_go_only_to_the_ranks_that_have_their_placeholders():
    with create({"vision": Layout(2), "language": Layout(4, cp=2, pp=2)}) as groups:
        own = groups["language"]
        chunks = training.get_model(provider(tiny_config(own.layout)), groups=own)
        encoder = Encoder(torch.nn.Linear(6, 32), Media("patches", IMAGE, 2))
        model = MultimodalModel(chunks, {"vision": encoder}, groups=groups)
        ids = torch.tensor([[IMAGE, IMAGE, 1, 2, 3, 4, 5, 6]])  # the first CP rank's quarter
        microbatch = {"input_ids": ids, "labels": ids // 2, "patches": torch.ones(1, 2, 6)}

        seen = []
        model.token_inputs.append(lambda whole, place: {"own_ids": place.pick(whole.input_ids)})
        chunks[0].module.register_forward_pre_hook(
            lambda _, args, kwargs: seen.append(kwargs.pop("own_ids").equal(kwargs["input_ids"])),
            with_kwargs=True,
        )
        with mock.patch.object(crossing, "swap", wraps=crossing.swap) as swap:
            training.compute_log_probs(model, [microbatch])
        expected = swap.call_args.args[2]
        assert expected == ({0: [((2, 32), torch.float32)]} if dist.get_rank() == 0 else {})
        assert seen == [True]


@pytest.mark.newest
@pytest.mark.ranks(4)
@pytest.mark.slow
def test_a_run_goes_on_in_other_arrangements(tmp_path):
    with create(SHARED) as shared, create(APART) as apart, create(Layout(4, cp=2)) as single:
        model, optimizer = build(shared)
        plain = Plain(whole_weights(model))
        assert_trains_as(plain, model, optimizer, range(2))  # the encoder has had one step fewer
        scheduler = training.get_scheduler(optimizer)
        scheduler.step(2)
        state = (model, optimizer, scheduler)
        save_checkpoint(tmp_path, 2, *state, extra={"at": 5}, async_save=True).wait()

        model, optimizer = build(apart, seed=1)
        scheduler = training.get_scheduler(optimizer)
        loaded = load_checkpoint(tmp_path, model, optimizer, scheduler)
        assert (loaded.extra, loaded.rng_restored, scheduler.num_steps) == ({"at": 5}, False, 2)
        assert_trains_as(plain, model, optimizer, [2])

        target, its_optimizer = build(single, seed=2)
        with Resharder(model, target, optimizers=(optimizer, its_optimizer)) as resharder:
            resharder.run()
        assert_trains_as(plain, target, its_optimizer, [3])

        with pytest.raises(CheckpointError, match=r"Unexpected in it: encoders\.vision"):
            load_checkpoint(tmp_path, target.language)
        load_checkpoint(tmp_path, target.language, strict=False)


@pytest.mark.ranks(4)
def test_offloaded_experts_in_bf16_with_dropout_and_a_witness_resume_exactly(tmp_path):
    witnesses = []

    def change(chunks, tower):
        tower.stem = torch.nn.Sequential(tower.stem, torch.nn.Dropout(0.2))
        tower.register_forward_pre_hook(lambda _, args: args[0].bfloat16())
        witnesses.extend([install_witness(chunks, 16)] if chunks else [])

    with create({"vision": Layout(3), "language": Layout(ep=2, ranks=[2, 3])}) as groups:
        model, optimizer = build(groups, change=change, **MOE, **BF16, **DROPOUT)
        samples = [each | {"witness_ids": n} for n, each in enumerate(samples_of(0))]
        train_step(model, optimizer, training.pack(samples, 32, groups=groups))
        for witness in witnesses:
            assert witness.audit(range(len(samples))).ok
        save_checkpoint(tmp_path, 1, model, optimizer, extra=dist.get_rank())
        wanted = train(model, optimizer, [3]), whole_weights(model)
        loaded = load_checkpoint(tmp_path, model, optimizer)
        assert (loaded.rng_restored, loaded.extra) == (True, dist.get_rank())

        training.offload_megatron_param_and_grad(model, offload_grad=True)
        training.offload_megatron_optimizer(optimizer)
        with pytest.raises(ConfigError, match="offloaded"):
            train(model, optimizer, [3])
        training.load_megatron_param_and_grad(model, model.own[0].groups.device, load_grad=True)
        training.load_megatron_optimizer(optimizer)
        found = train(model, optimizer, [3]), whole_weights(model)
        torch.testing.assert_close(found, wanted, atol=0, rtol=0)


@pytest.mark.ranks(4)
@pytest.mark.slow
def test_two_encoders_with_experts_and_lora_resume_from_adapters_on_one_rank(tmp_path):
    def joined(groups):
        own = groups["language"] if isinstance(groups, ModuleGroups) else groups
        if own:
            own.rng.seed(1)
        lora = {"r": 2, "target_modules": ["q_proj", "v_proj"]}
        options = {"lora": lora, "dtype": torch.float32, "wrap_with_ddp": False}
        chunks = own and hf.from_pretrained(tmp_path / "base", groups=own, **options)
        torch.manual_seed(1)
        width, encoders = tiny.BASE["hidden_size"], {}
        for name, media in zip(("vision", "video"), MEDIA, strict=True):
            module = torch.nn.Sequential(torch.nn.Linear(6, 8), torch.nn.Linear(8, width))
            module[0].requires_grad_(False)
            encoders[name] = Encoder(module, attrs.evolve(media, forward=media.forward and frames))
        model = training.wrap_model(MultimodalModel(chunks, encoders, groups=groups))
        return model, training.get_optimizer(model, ADAM)

    def frames(module, items):
        return torch.cat([module(pixels[: len(pixels) // 2]) for pixels, _ in items])

    if dist.get_rank() == 0:
        tiny.reference("qwen3_moe", attention_dropout=0.0).save_pretrained(tmp_path / "base")
    dist.barrier()
    layouts = {"vision": Layout(3), "video": Layout(ranks=[3]), "language": Layout(ep=2)}
    with create(layouts) as groups:
        model, optimizer = joined(groups)
        train(model, optimizer, [0])
        save_checkpoint(tmp_path / "run", 1, model, optimizer, adapter_only=True)
        found = train(model, optimizer, [2, 3]), whole_weights(model)
    with create(Layout(ranks=[dist.get_rank()])) as groups:
        model, optimizer = joined(groups)
        load_checkpoint(tmp_path / "run", model, optimizer)
        assert_close(found, (train(model, optimizer, [2, 3]), whole_weights(model)))


@pytest.mark.ranks(4)
def test_what_goes_wrong_on_one_rank_reaches_all_and_changes_nothing(tmp_path):
    def fail(*_):
        raise ValueError("broken")

    with create(APART) as groups:
        model, optimizer = build(groups)
        plain, tower, rank = Plain(whole_weights(model)), model.encoders["vision"], dist.get_rank()
        samples = samples_of(0)
        samples[4]["patches"].pop()
        with pytest.raises(ConfigError, match=r"Sample 4 has 8 placeholders .* with 7 rows"):
            train_step(model, optimizer, training.pack(samples, 32, groups=groups))
        samples = samples_of(2)  # the total is right
        samples[0]["patches"] = samples[1].pop("patches")
        with pytest.raises(ConfigError, match="Sample 0 has 0 placeholders"):
            train_step(model, optimizer, training.pack(samples, 64, groups=groups))
        with pytest.raises(ConfigError, match="not the language model's"):
            train_step(model, optimizer, batch_of(0, model) or samples)
        with pytest.raises((ValueError, ConfigError), match="broken"):
            train_step(model, optimizer, batch_of(0, model), loss_fn=fail)

        def fail_in_backward(_module, _inputs, outputs):
            outputs[0].register_hook(fail)

        hooks = {
            "broken": fail,
            r"For sample \d.* gave outputs of": lambda _, inputs, outputs: [x[1:] for x in outputs],
            "broke": fail_in_backward,
        }
        for message, hook in hooks.items():
            handle = tower.register_forward_hook(hook) if rank == 1 else mock.Mock()
            with pytest.raises((ValueError, ConfigError), match=message):
                train(model, optimizer, [0])
            handle.remove()

        handle = tower.head.bias.register_hook(lambda g: g * math.nan) if rank == 1 else mock.Mock()
        assert train_step(model, optimizer, batch_of(0, model)).skipped
        handle.remove()
        assert train_step(model, optimizer, batch_of(0, model), loss_fn=lambda v, _: v / 0).skipped
        assert_trains_as(plain, model, optimizer, [0])

        if rank == 3:  # the others wait in the pipeline, or for its end
            model.language[0].module.decoder.register_forward_hook(fail)
        with pytest.raises(ValueError if rank == 3 else GroupError, match="broken"):
            train(model, optimizer, [0])
        with pytest.raises(GroupError, match="aborted earlier"):
            train_step(model, optimizer, [])
        save_checkpoint(tmp_path, 1, model, optimizer)


@pytest.mark.ranks(2)
def test_what_it_cannot_do_is_refused_by_name():
    def refused(message):
        return pytest.raises(ConfigError, match=message)

    with create({"vision": Layout(1), "language": Layout(2)}) as groups:
        model, optimizer = build(groups)
        with refused("does not take a MultimodalModel"):
            install_witness(model, 4)
        with refused("does not train all parts"):
            train_step(model, optimizer.by_part["language"], [])
        with refused("share a gradient norm"):
            optimizer.step()
        with refused("muon"):
            training.get_optimizer(model, {"lr": 1, "optimizer": "muon"})
        encoders = {
            "the same names": {"audio": Encoder(Tower(), MEDIA)},
            "normalises over a batch": {"vision": Encoder(torch.nn.BatchNorm1d(2), MEDIA)},
            "has 4 layers": {"vision": Encoder(Tower(), MEDIA, after_layers=[4])},
            "Pass the same": {"vision": Encoder(Tower(), MEDIA[dist.get_rank()])},
            "is a NoneType": {"vision": Encoder(None, MEDIA)},
            "has no values yet": {"vision": Encoder(torch.nn.LazyLinear(32), MEDIA)},
            "is in float64": {"vision": Encoder(Tower().double(), MEDIA)},
            "also a parameter of 'language'": {"vision": Encoder(model.language[0], MEDIA)},
        }
        for message, each in encoders.items():
            with refused(message):
                MultimodalModel(model.language, each, groups=groups)
        with refused("loss scale"):
            build(groups, fp16=True, params_dtype=torch.float16)
    with create({"vision": Layout(tp=2), "language": Layout(2)}) as groups, refused("no tp"):
        MultimodalModel(None, {"vision": Encoder(Tower(), MEDIA)}, groups=groups)


@pytest.mark.ranks(2)
def test_an_encoder_is_still_checked_after_it_has_joined():
    with create(Layout(2)) as groups:
        chunks = training.get_model(
            provider(tiny_config(groups.layout)), wrap_with_ddp=False, groups=groups
        )
        tower = torch.nn.Sequential(torch.nn.Linear(6, 32), torch.nn.BatchNorm1d(32)).eval()
        twice = {"image": Encoder(tower, MEDIA[0]), "video": Encoder(tower, MEDIA[1])}
        with pytest.raises(ConfigError, match="also a parameter of 'image'"):
            MultimodalModel(chunks, twice, groups=groups)

        model = MultimodalModel(chunks, {"image": twice["image"]}, groups=groups)
        for call in (training.wrap_model, lambda model: training.get_optimizer(model, ADAM)):
            tower[0].requires_grad_(dist.get_rank() == 0)
            with pytest.raises(ConfigError, match="Ranks differ"):
                call(model)
            tower.requires_grad_(True)
            optimizer = call(model)
        tower.train(dist.get_rank() == 1)
        with pytest.raises(ConfigError, match="normalises over a batch"):
            train_step(model, optimizer, training.pack(samples_of(2), 32, groups=groups))


@given(st.lists(st.integers(0, 1000), max_size=6), st.integers(1, 3))
def test_the_busiest_rank_is_near_the_best_that_the_items_allow(costs, ranks):
    def busiest(chosen):
        return max(sum(itertools.compress(costs, (c == r for c in chosen))) for r in range(ranks))

    best = min(map(busiest, itertools.product(range(ranks), repeat=len(costs))))
    assert len(chosen := spread(costs, ranks)) == len(costs)
    assert set(chosen) <= set(range(ranks))
    assert busiest(chosen) <= 1.2 * best
