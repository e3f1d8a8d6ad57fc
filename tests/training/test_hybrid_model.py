"""Megatron's hybrid model gives the single-rank answer, and trades checkpoints with a GPT."""

import pytest
import torch
from megatron.core.packed_seq_params import PackedSeqParams

from pgkit import ConfigError, Layout, ProcessGroupCollection
from pgkit.checkpoint import CheckpointError, load_checkpoint, save_checkpoint
from pgkit.kernels.mamba import split_conv1d_scan
from pgkit.reshard import Resharder
from pgkit.training import (
    compute_log_probs,
    get_model,
    get_optimizer,
    hybrid_stack_spec,
    unwrap_model,
)
from pgkit.upstream.megatron.language_models import hybrid_model
from pgkit.upstream.megatron.versions import MEGATRON
from tests.models import MOE, OVERLAP, VOCAB, build, full_weights, tiny_config, train
from tests.training.test_parity import newest, ragged, slow
from tests.training.test_router_statistics import RECOMPUTE

create = ProcessGroupCollection.create
MAMBA = {"mamba_num_heads": 8, "mamba_head_dim": 4, "mamba_num_groups": 2, "mamba_state_dim": 6}
EXPERTS = MOE | {"moe_ffn_hidden_size": 16, "moe_aux_loss_coeff": 0.1}
PATTERN = "*EM-"


def hybrid(groups, pattern=PATTERN, *, seed=7, ddp=None, **fields):
    groups.rng.seed(seed)
    fields = {"num_layers": len(pattern)} | MAMBA | (EXPERTS if "E" in pattern else {}) | fields
    config = tiny_config(groups.layout, **fields)
    sizes = {"vocab_size": VOCAB, "max_sequence_length": 64, "position_embedding_type": "rope"}
    sizes["share_embeddings_and_output_weights"] = True

    def provide(**chunk):
        return hybrid_model(config, hybrid_stack_spec(config), pattern, **sizes, **chunk)

    model = get_model(provide, ddp_config=ddp, groups=groups)
    return model, get_optimizer(model, {"lr": 1e-3, "adam_eps": 1e-6})


def mixed(step):
    """Padded rows, and a packed one."""
    return ragged(step)[1:3]


def packed(step):
    return ragged(step)[2:3]


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=2e-5)


def alone():
    """This rank by itself."""
    return create(Layout(ranks=[torch.distributed.get_rank()]))


@pytest.mark.newest
@pytest.mark.ranks(4)
@pytest.mark.slow
def test_every_layout_gives_one_ranks_steps_and_resumes_on_the_next(tmp_path):
    with alone() as groups:
        built = hybrid(groups)
        start, expected = full_weights(built[0], groups), train(*built, groups, range(3), mixed)
        end = full_weights(built[0], groups)
    layouts = [
        (Layout(tp=2, pp=2, vpp=2 if MEGATRON >= (0, 17) else None), {}),
        (Layout(tp=2, cp=2, ep=2), RECOMPUTE if MEGATRON >= (0, 18) else {}),
        (Layout(4, ep=2), {}),
    ]
    for step, (layout, fields) in enumerate(layouts):
        with create(layout) as groups:
            built = hybrid(groups, **fields)
            torch.testing.assert_close(full_weights(built[0], groups), start, atol=0, rtol=0)
            if step:
                load_checkpoint(tmp_path, *built)
            assert_same(train(*built, groups, [step], mixed), [expected[step]])
            save_checkpoint(tmp_path, step + 1, *built)
            if step == 2:
                with create(Layout(tp=2, pp=2)) as others:
                    target, _ = hybrid(others, seed=8)
                    Resharder(built[0], target).run()
                    assert_same(full_weights(target, others), end)


@pytest.mark.ranks(2)
def test_overlapped_gathers_reach_the_convolution():
    with create(Layout(2)) as groups:
        expected = train(*hybrid(groups, "M"), groups, range(2), mixed)
        overlapped = hybrid(groups, "M", ddp=OVERLAP | {"bucket_size": 1})
        assert_same(train(*overlapped, groups, range(2), mixed), expected)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("pattern", ["*-*-", slow("*E*E"), newest("*-*E")])
def test_a_checkpoint_crosses_to_a_gpt_and_back_with_its_optimizer(pattern, tmp_path):
    fields = {"tied": True, "eps": 1e-6, "num_layers": 2}
    if "E" in pattern:
        fields |= EXPERTS | {"moe_layer_freq": [0, 1] if "-" in pattern else 1}
    with create(Layout(tp=2)) as split, create(Layout(pp=2)) as staged:
        gpt = build(split, **fields)
        train(*gpt, split, [0], packed)
        save_checkpoint(tmp_path, 1, *gpt)
        expected = train(*gpt, split, [1, 2], packed)

        crossed = hybrid(staged, pattern, seed=8)
        load_checkpoint(tmp_path, *crossed)
        assert_same(train(*crossed, staged, [1], packed), expected[:1])
        save_checkpoint(tmp_path, 2, *crossed)

        back = build(split, seed=9, **fields)
        load_checkpoint(tmp_path, *back)
        assert_same(train(*back, split, [2], packed), expected[1:])
        assert_same(full_weights(back[0], split), full_weights(gpt[0], split))
        if "E" not in pattern:
            with pytest.raises(
                CheckpointError, match=r"hybrid model has decoder\.layers\.2\.mixer"
            ):
                load_checkpoint(tmp_path, *hybrid(staged, "*-M-"), iteration=1, strict=False)


@pytest.mark.patches
@pytest.mark.ranks(2)
def test_a_packed_sample_is_as_it_is_alone():
    ids = torch.randint(VOCAB, (1, 12), generator=torch.Generator().manual_seed(0))
    bounds = torch.tensor([0, 5, 12], dtype=torch.int32)
    with alone() as groups:
        model, _ = hybrid(groups, "M*M-")
        apart = [{"input_ids": each, "labels": each // 2} for each in ids.split([5, 7], dim=1)]
        expected = torch.cat(compute_log_probs(model, apart), dim=1)
        row = {"input_ids": ids, "labels": ids // 2, "cu_seqlens": bounds}
        for layout in (Layout(cp=2), Layout(pp=2)):
            with create(layout) as split:
                assert_same(compute_log_probs(hybrid(split, "M*M-")[0], [row])[0], expected)

        ids, bounds = ids.to(groups.device), bounds.to(groups.device)
        own = PackedSeqParams("thd", bounds, bounds, max_seqlen_q=7, max_seqlen_kv=7)
        with groups.activate(), torch.no_grad():
            losses = unwrap_model(model)[0](ids, None, None, labels=ids // 2, packed_seq_params=own)
        assert_same(-losses.cpu(), expected.cpu())


@pytest.mark.patches
@pytest.mark.ranks(2)
def test_what_a_hybrid_cannot_do_is_refused_by_name():
    refused = [{"mtp_num_layers": 1}, {"use_mamba_mem_eff_path": False}]
    refused += [RECOMPUTE] if MEGATRON < (0, 18) else []
    with create(Layout(2)) as groups:
        for fields in refused:
            with pytest.raises(ConfigError, match=f"{next(iter(fields))}="):
                hybrid(groups, "M-", **fields)
    if MEGATRON < (0, 17):
        with create(Layout(pp=2, vpp=2)) as groups, pytest.raises(ConfigError, match="without vpp"):
            hybrid(groups)


def kept_by_a_mixer(layout, tokens):
    """The bytes of the activations that its forward pass keeps for backward."""
    kept = {}

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with create(layout) as groups, groups.activate():
        mixer = unwrap_model(hybrid(groups, "M")[0])[0].decoder.layers[0].mixer
        hidden = torch.randn(tokens // layout.cp, 1, 32, device=groups.device, requires_grad=True)
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            mixer(hidden)
    return sum(kept.values())


@pytest.mark.ranks(2)
def test_mambas_memory_is_linear_in_the_tokens_and_shared_under_cp():
    short, long = (kept_by_a_mixer(Layout(2), tokens) for tokens in (1024, 2048))
    assert 1.5 * short < long <= 2.02 * short
    assert kept_by_a_mixer(Layout(cp=2), 2048) < 0.55 * long


@pytest.mark.newest
@pytest.mark.parametrize("lengths", [[70], [1, 2, 13, 16, 5, 33]])
def test_the_scan_and_its_gradients_are_those_of_transformers_mamba_2(lengths):
    from transformers.models.mamba2.modeling_mamba2 import Mamba2Config, Mamba2Mixer

    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_heads": 4, "head_dim": 4, "state_size": 3, "n_groups": 2}
    mixer = Mamba2Mixer(Mamba2Config(**sizes, chunk_size=8), 0)
    for parameter in mixer.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    hidden, weights = torch.randn(2, 70, 8, requires_grad=True), torch.randn(2, 70, 8)
    expected = torch.cat([mixer(sample) for sample in hidden.split(lengths, dim=1)], dim=1)

    samples = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths)).expand(2, -1)
    own = (mixer.conv1d.weight[:, 0], mixer.conv1d.bias, mixer.dt_bias, -mixer.A_log.exp(), mixer.D)
    options = {"chunk_size": 4, "headdim": 4, "ngroups": 2, "seq_idx": samples}
    found = mixer.out_proj(mixer.norm(split_conv1d_scan(mixer.in_proj(hidden), *own, **options)))
    assert_same(found, expected)
    inputs = (hidden, *mixer.parameters())
    gradients = (torch.autograd.grad(each, inputs, weights) for each in (found, expected))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)
