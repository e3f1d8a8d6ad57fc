import itertools
import json
import re
import subprocess
import sys
from pathlib import Path

import attrs
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pgkit import ConfigError, Layout, LayoutError
from pgkit.families.architecture import check_layout, layers_per_chunk, padded_vocab
from pgkit.families.fields import MAX_JSON_BYTES, config_dict, read_architecture
from pgkit.families.peft_config import read_peft_config

SMOL = {
    "model_type": "llama",
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
}
MOE = SMOL | {"model_type": "qwen3_moe", "num_experts": 12, "moe_intermediate_size": 10}


def test_it_needs_no_torch():
    code = (
        "import sys, pgkit.families.settings, pgkit.families.weights;"
        "assert not {'torch', 'megatron', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_every_form_of_a_config_reads_the_same(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SMOL))
    quoted = {name: str(value) for name, value in SMOL.items()}
    forms = [SMOL, quoted, tmp_path, str(tmp_path / "config.json")]
    (model,) = set(map(read_architecture, forms))
    assert (model.layers, model.kv_heads, model.head_size, model.experts) == (30, 3, 64, 0)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (SMOL | {"model_type": "qwen3moe"}, "Did you mean 'qwen3_moe'"),
        (SMOL | {"model_type": ["llama"]}, "The families are llama"),
        (SMOL | {"hidden_size": None}, "lacks hidden_size"),
        (SMOL | {"num_attention_heads": 0}, "num_attention_heads=0"),
        (SMOL | {"vocab_size": 1.5}, "vocab_size=1.5"),
        (SMOL | {"num_hidden_layers": 10**9}, "from 1 to 10000"),
        (SMOL | {"num_key_value_heads": 2}, "Give 1, 3 or 9"),
        (SMOL | {"tie_word_embeddings": "maybe"}, "neither true nor false"),
        (SMOL | {"notes": json.loads("[" * 50 + "]" * 50)}, "nests over"),
        (MOE | {"num_experts_per_tok": 13}, "num_experts_per_tok=13"),
        (MOE | {"num_local_experts": 8}, "Keep one of them"),
        (MOE | {"mlp_only_layers": "0,1"}, "not a list"),
        (7, "is a int"),
        ("nowhere/config.json", "Cannot read nowhere"),
    ],
)
def test_a_bad_config_is_refused(config, message):
    with pytest.raises(ConfigError, match=message):
        read_architecture(config)


PUBLISHED = sorted((Path(__file__).parent / "published").glob("*.json"))
# They are numbers or names, and no sizes.
UNSIZED = re.compile(r".*(_id|theta|factor|_freq|swiglu_limit|scalar)|ep_size|pretraining_tp")


@pytest.mark.parametrize("file", PUBLISHED, ids=lambda file: file.stem)
def test_an_absurd_size_in_any_field_is_refused_by_name(file):
    config = config_dict(file)
    sizes = [k for k, v in config.items() if type(v) is int and not UNSIZED.fullmatch(k)]
    assert len(sizes) > 6
    for name, size in itertools.product(sizes, (10**9, "1e9", 10**400)):
        with pytest.raises(ConfigError, match=name):
            read_architecture(config | {name: size})


def test_absurd_sizes_are_refused_together_inside_rotary_settings_and_in_lora():
    with pytest.raises(ConfigError, match="num_experts=4096 and num_hidden_layers=4096"):
        read_architecture(MOE | {"num_experts": 4096, "num_hidden_layers": 4096})
    yarn = {"rope_type": "yarn", "original_max_position_embeddings": 10**9}
    with pytest.raises(ConfigError, match=r"rope_scaling\.original_max_position_embeddings="):
        read_architecture(SMOL | {"rope_scaling": yarn})
    for name, size in {
        "r": 10**9,
        "rank_pattern": {"q": 10**9},
        "layers_to_transform": 10**9,
    }.items():
        with pytest.raises(ConfigError, match=rf"lora\.{name}"):
            read_peft_config({name: size})


def test_a_huge_file_is_not_read(tmp_path):
    with (tmp_path / "config.json").open("w") as file:
        file.truncate(MAX_JSON_BYTES + 1)
    with pytest.raises(ConfigError, match="over 64 MiB"):
        read_architecture(tmp_path)


@pytest.mark.parametrize(
    ("config", "layout", "message"),
    [
        (SMOL, Layout(tp=2), "9 attention heads. Set tp to 1 or 3"),
        (SMOL, Layout(tp=9), "3 key-value heads"),
        (SMOL | {"intermediate_size": 1000}, Layout(tp=3), "intermediate size, 1000. Set tp to 1."),
        (SMOL, Layout(pp=8, vpp=4), "to 30 or less"),
        (SMOL, Layout(ep=2), "Set ep to 1."),
        (MOE, Layout(ep=8), "Set ep to 1, 2, 3, 4, 6 or 12"),
        (MOE, Layout(tp=3), "Set expt_tp to 1, 2, 5 or 10"),
    ],
)
def test_a_layout_is_refused_with_the_sizes_that_fit(config, layout, message):
    with pytest.raises(LayoutError, match=message):
        check_layout(read_architecture(config), layout)


def test_a_width_that_no_layer_has_does_not_limit_tp():
    model = read_architecture(MOE | {"intermediate_size": 1000})
    check_layout(model, Layout(tp=3, ep=3, expt_tp=1))
    with pytest.raises(LayoutError, match="intermediate size"):
        check_layout(attrs.evolve(model, moe_layers=(0,)), Layout(tp=3, ep=3, expt_tp=1))


@settings(max_examples=100)
@given(st.integers(2, 16), st.integers(1, 4), st.integers(0, 100))
def test_layers_are_spread_evenly_and_the_ends_get_least(pp, vpp, more):
    model = attrs.evolve(read_architecture(SMOL), layers=pp * vpp + more)
    counts = layers_per_chunk(model, Layout(pp=pp, vpp=vpp))
    assert (len(counts), sum(counts)) == (pp * vpp, model.layers)
    assert max(counts) - min(counts) <= 1
    assert counts[-1] == min(counts)
    assert all(counts[0] <= count for count in counts[1:-1])


def test_the_vocabulary_is_padded_no_more_than_needed():
    model = read_architecture(SMOL)
    assert [padded_vocab(model, tp) for tp in (1, 3, 5)] == [49152, 49152, 49155]
