"""Exports that leave out a part of the model."""

import functools

import pytest
import torch

from pgkit import ConfigError, Layout, ProcessGroupCollection
from pgkit.hf import iter_weights, save_pretrained
from tests.hf import tiny
from tests.hf.test_built import build

pytestmark = pytest.mark.newest
EMBEDDING = "model.embed_tokens.weight"


@pytest.mark.ranks(1)
def test_a_larger_vocabulary_and_an_untied_value_head_are_left_out(tmp_path):
    described = tiny.config_of("llama", tie_word_embeddings=True)
    with ProcessGroupCollection.create(Layout()) as groups:
        model = build(described, groups, vocab_size=256)
        for export in (iter_weights, functools.partial(save_pretrained, path=tmp_path)):
            with pytest.raises(
                ConfigError, match="vocab_size=256, and its Hugging Face config has"
            ):
                export(model)
        save_pretrained(model, tmp_path, hf_config=described, progress=False)
        rows = model[0].embedding.word_embeddings.weight[: described["vocab_size"]]
        assert tiny.stored(tmp_path)[EMBEDDING].equal(rows.cpu())

        model = build(described, groups, share_embeddings_and_output_weights=False)
        model[0].output_layer = torch.nn.Linear(described["hidden_size"], 1, bias=False)
        save_pretrained(model, tmp_path, ignore=iter(["output_layer.*"]), progress=False)
        stored = tiny.stored(tmp_path)
        assert stored[EMBEDDING].equal(model[0].embedding.word_embeddings.weight.cpu())
        assert "lm_head.weight" not in stored
