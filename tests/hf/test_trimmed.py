"""Exports that leave out a part of the model."""

import pytest
import torch

from pgkit import Layout, ProcessGroupCollection
from pgkit.hf import save_pretrained
from tests.hf import tiny
from tests.hf.test_built import build

pytestmark = pytest.mark.newest
EMBEDDING = "model.embed_tokens.weight"


@pytest.mark.ranks(1)
def test_a_larger_vocabulary_and_an_untied_value_head_are_left_out(tmp_path):
    described = tiny.config_of("llama", tie_word_embeddings=True)
    with ProcessGroupCollection.create(Layout()) as groups:
        model = build(described, groups, vocab_size=256)
        with pytest.warns(UserWarning, match="vocab_size=256, and the export is trimmed"):
            save_pretrained(model, tmp_path, progress=False)
        rows = model[0].embedding.word_embeddings.weight[: described["vocab_size"]]
        assert tiny.stored(tmp_path)[EMBEDDING].equal(rows.cpu())

        model = build(described, groups, share_embeddings_and_output_weights=False)
        model[0].output_layer = torch.nn.Linear(described["hidden_size"], 1, bias=False)
        save_pretrained(model, tmp_path, ignore=iter(["output_layer.*"]), progress=False)
        stored = tiny.stored(tmp_path)
        assert stored[EMBEDDING].equal(model[0].embedding.word_embeddings.weight.cpu())
        assert "lm_head.weight" not in stored
