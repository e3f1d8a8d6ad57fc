"""Rows are cut or filled only where they are known to be padding."""

import pytest
import torch
from megatron.core.models.gpt import GPTModel

from pgkit import Layout, ProcessGroupCollection, training
from pgkit.checkpoint import CheckpointError, load_checkpoint, save_checkpoint
from pgkit.reshard import Resharder, ReshardError
from tests.checkpoint.helpers import assert_identical
from tests.models import full_weights

pytestmark = [pytest.mark.newest, pytest.mark.ranks(2)]
create = ProcessGroupCollection.create
WORDS, OUTPUT = "embedding.word_embeddings.weight", "output_layer.weight"
LLAMA = {"model_type": "llama", "num_hidden_layers": 1, "num_attention_heads": 2}
LLAMA |= {"hidden_size": 8, "intermediate_size": 8}


def llama(groups, vocab, *, seed=0, labels=None, rows=None):
    """With `rows`, the program pads the vocabulary itself."""
    groups.rng.seed(seed)
    described = LLAMA | {"vocab_size": vocab}
    config = training.convert_config(described, {"param_dtype": "fp32"}, groups=groups)

    def provide(**chunk):
        chunk |= training.gpt_model_kwargs(described) | ({"vocab_size": rows} if rows else {})
        model = GPTModel(config, training.gpt_layer_spec(config), **chunk)
        if labels:
            model.output_layer = torch.nn.Linear(8, labels, bias=False)
            torch.nn.init.constant_(model.output_layer.weight, seed)
        return model

    return training.get_model(provide, wrap_with_ddp=False, groups=groups)


def test_a_checkpoint_fits_one_vocabulary_and_one_head(tmp_path):
    with create(Layout(2, tp=2)) as split, create(Layout(2)) as whole:
        source = llama(split, 15)
        saved = full_weights(source, split)
        save_checkpoint(tmp_path, 1, source)
        save_checkpoint(tmp_path, 2, llama(split, 15, labels=5))
        save_checkpoint(tmp_path, 3, llama(split, 15, rows=32))
        for iteration, groups, model, message in [
            (1, split, {"vocab": 16}, "vocabulary of 15, and the model's has 16"),  # equal shapes
            (1, whole, {"vocab": 16}, "vocabulary of 15, and the model's has 16"),
            (1, whole, {"vocab": 15, "rows": 24}, "pass its size as vocab_size="),
            (1, whole, {"vocab": 15, "labels": 15}, r"output_layer.weight .* shape \(16, 8\)"),
            (2, whole, {"vocab": 15, "labels": 3}, r"output_layer.weight .* shape \(5, 8\)"),
            (2, whole, {"vocab": 15}, r"output_layer.weight .* shape \(5, 8\)"),
            (3, whole, {"vocab": 15}, "pass its size as vocab_size="),
        ]:
            target = llama(groups, seed=1, **model)
            before = full_weights(target, groups)
            with pytest.raises(CheckpointError, match=message):
                load_checkpoint(tmp_path, target, iteration=iteration)
            assert_identical(full_weights(target, groups), before)

        target = llama(whole, 15, seed=1)
        load_checkpoint(tmp_path, target, iteration=3, vocab_size=15)
        with pytest.raises(CheckpointError, match=r"vocab_size=14, but .* 15 real rows"):
            load_checkpoint(tmp_path, target, iteration=1, vocab_size=14)
        load_checkpoint(tmp_path, target, iteration=1)
        assert full_weights(target, whole)[OUTPUT].equal(saved[OUTPUT][:15])

        critic = llama(whole, 18, seed=1, labels=1)
        before = full_weights(critic, whole)
        loaded = load_checkpoint(tmp_path, critic, iteration=1, strict=False)
        after = full_weights(critic, whole)
        assert loaded.missing_keys == (f"{WORDS}[15:18]", OUTPUT)
        assert after[WORDS].equal(torch.cat([saved[WORDS][:15], before[WORDS][15:]]))
        assert after[OUTPUT].equal(before[OUTPUT])


def test_a_resharder_moves_one_vocabulary_and_one_head():
    with create(Layout(2, tp=2)) as split, create(Layout(2)) as whole:
        for held, wanted, options, message in [
            ({"labels": 5}, {"labels": 3}, {}, r"output_layer.weight has shape \(5, 8\)"),
            ({"labels": 5}, {}, {}, r"output_layer.weight has shape \(5, 8\)"),
            ({}, {"labels": 1}, {"vocab_size": 15}, r"output_layer.weight has shape \(16, 8\)"),
            ({"rows": 32}, {}, {}, "pass the real size as vocab_size="),
            ({}, {}, {"vocab_size": 14}, "vocab_size=14, but .* 15 real rows"),
        ]:
            with pytest.raises(ReshardError, match=message):
                Resharder(llama(split, 15, **held), llama(whole, 15, **wanted), **options)

        source, target = llama(split, 15), llama(whole, 15, seed=1)
        with Resharder(source, target) as resharder:
            resharder.run()
            assert full_weights(target, whole)[WORDS].equal(full_weights(source, split)[WORDS][:15])
            target[0].added = torch.nn.Linear(1, 1)
            with pytest.raises(ReshardError, match=r"has gained added\.weight"):
                resharder.run()
            del target[0].added
            layer = target[0].decoder.layers[0]
            norms = layer.pre_mlp_layernorm, layer.input_layernorm
            layer.input_layernorm, layer.pre_mlp_layernorm = norms
            with pytest.raises(ReshardError, match="has another place in it"):
                resharder.run()
