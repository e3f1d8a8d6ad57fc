"""Published multimodal configs with their sizes shrunk, and samples in their processors' form.

Those in published_whole/ have the values of copies in public repositories, and were not compared
with the hub's. Gemma's is mlx-community's, without what its quantisation adds.
"""

import json
from pathlib import Path

import pytest
import torch

from tests.hf import tiny

_FOLDERS = (Path(__file__).with_name("published_whole"), Path(__file__).parents[1] / "families")
IMAGE, VIDEO, START, END, VOCAB = 57, 58, 59, 60, 61
_IDS = {"image_token_id": IMAGE, "video_token_id": VIDEO, "image_token_index": IMAGE}
_IDS |= {"vision_start_token_id": START, "vision_end_token_id": END, "vision_token_id": 0}
_IDS |= {"boi_token_index": START, "eoi_token_index": END, "bos_token_id": 1, "eos_token_id": 2}
_TEXT = {"vocab_size": VOCAB, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
_TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
_TEXT |= {"moe_intermediate_size": 12, "num_experts": 4, "num_experts_per_tok": 2}
_TEXT |= {"shared_expert_intermediate_size": 20, "mm_tokens_per_image": 4}
_TOWER = {"depth": 2, "num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 24}
_TOWER |= {"num_heads": 2, "num_attention_heads": 2, "out_hidden_size": 32, "image_size": 8}
_TOWER |= {"patch_size": 2, "spatial_patch_size": 2, "num_position_embeddings": 16}
_TOWER |= {"window_size": 8, "fullatt_block_indexes": [1]}
_DELTA = {"layer_types": ["linear_attention", "full_attention"], "head_dim": 64}
_DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
_DELTA |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
# With the published one, such narrow heads put transformers' own norm 2e-3 from that in fp64.
_DELTA |= {"rms_norm_eps": 1e-2}
_GEMMA = {"vocab_size": VOCAB, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
_GEMMA |= {"sliding_window": 6, "sliding_window_pattern": 2, "query_pre_attn_scalar": 16}
_SECTIONS = {"rope_scaling": {"type": "mrope", "mrope_section": [1, 1, 6]}}
_TAPS = {"deepstack_visual_indexes": [0, 1]}
# The hub name, and further changes to the text's and the tower's fields.
MODELS = {
    "qwen3_5": ("Qwen--Qwen3.5-27B", _DELTA, {}),
    "qwen3_5_moe": ("Qwen--Qwen3.5-35B-A3B", _DELTA, {}),
    "qwen2_5_vl": ("Qwen--Qwen2.5-VL-3B-Instruct", _SECTIONS, {}),
    "qwen3_vl": ("Qwen--Qwen3-VL-8B-Instruct", {}, _TAPS),
    "qwen3_vl_moe": ("Qwen--Qwen3-VL-30B-A3B-Instruct", {}, _TAPS),
    "gemma3": ("google--gemma-3-4b-it", _GEMMA, {}),
}


def published(kind):
    (file,) = (file for folder in _FOLDERS for file in folder.rglob(f"{MODELS[kind][0]}.json"))
    return json.loads(file.read_text())


def config_of(kind):
    config, (_, text, tower) = published(kind), MODELS[kind]
    for part, sizes, more in (
        (config, _IDS | _TEXT, {}),
        (config.get("text_config", config), _IDS | _TEXT, text),
        (config["vision_config"], _TOWER, tower),
    ):
        part |= {field: size for field, size in sizes.items() if field in part} | more
    return config


def saved(config, folder):
    """The model in transformers, with random weights. The folder has `config` as it is."""
    import transformers

    if config["model_type"] not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {config['model_type']}")
    described = transformers.AutoConfig.for_model(**json.loads(json.dumps(config)))
    builder = transformers.AutoModelForImageTextToText
    model = builder.from_config(described, dtype=torch.float32, attn_implementation="eager")
    tiny.randomised(model.float()).save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(config))
    return model


def reload(folder):
    import transformers

    model, report = transformers.AutoModelForImageTextToText.from_pretrained(
        folder, output_loading_info=True, attn_implementation="eager"
    )
    assert not any(report.values()), report
    return tiny.with_eager_experts(model)


def sample(kind, seed, *items):
    """An item is a grid of patches, which is a video's if it has several frames."""
    draw = {"generator": torch.Generator().manual_seed(seed)}

    def words():
        return torch.randint(3, IMAGE, (int(torch.randint(1, 4, (), **draw)),), **draw).tolist()

    ids, found = words() + words(), {}
    for frames, rows, columns in items:
        tokens = rows * columns // 4
        if kind == "gemma3":
            runs, own = [[IMAGE] * 4], {"pixel_values": torch.randn(1, 3, 8, 8, **draw)}
        else:
            pixels = torch.randn(frames * rows * columns, 24, **draw)
            grid = torch.tensor([[frames, rows, columns]])
            runs, own = [[IMAGE] * tokens], {"pixel_values": pixels, "image_grid_thw": grid}
        if kind != "gemma3" and frames > 1:
            runs = [[VIDEO] * tokens] * frames
            own = {"pixel_values_videos": pixels, "video_grid_thw": grid}
        if kind == "qwen2_5_vl" and frames > 1:
            runs, own["second_per_grid_ts"] = [[VIDEO] * tokens * frames], torch.tensor([1.0])
        for run in runs:
            ids += [START, *run, END, *words()]
        found |= {k: torch.cat([found[k], v]) if k in found else v for k, v in own.items()}
    ids = torch.tensor([ids])
    types = "token_type_ids" if kind == "gemma3" else "mm_token_type_ids"
    found |= {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    found |= {types: (ids == IMAGE) + 2 * (ids == VIDEO)}
    return found | {"labels": torch.randint(VOCAB, ids.shape, **draw)}


def samples(kind, step):
    """With two images, with none, with an image after a video, and with a video alone."""
    items = [[(1, 4, 6), (1, 2, 2)], [], [(2, 2, 6), (1, 6, 4)], [(2, 6, 2)]]
    return [sample(kind, 10 * step + n, *each) for n, each in enumerate(items)]


def log_probs(model, given):
    import transformers

    unread = ["labels", *["mm_token_type_ids"] * transformers.__version__.startswith("4.")]
    logits = model(**{k: v for k, v in given.items() if k not in unread}, use_cache=False).logits
    return logits.float().log_softmax(-1).gather(-1, given["labels"][..., None])[..., 0]


def loss(model, step):
    each = (log_probs(model, one)[0] for one in samples(model.config.model_type, step))
    return -torch.cat(list(each)).mean()


def save_processor(folder):
    """Its words "w0", "w1" and so on are the tokens below the special ones."""
    import tokenizers
    import transformers

    special = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
    kind = json.loads((folder / "config.json").read_text())["model_type"]
    breaks = []
    if kind == "gemma3":
        special = ["<image_soft_token>", "<unused>", "<start_of_image>", "<end_of_image>"]
        breaks = ["\n" * count for count in range(1, 5)]
    words = [*(f"w{number}" for number in range(IMAGE - len(breaks))), *breaks, *special]
    numbers = {word: number for number, word in enumerate(words)}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(numbers, unk_token="w0"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    inner.add_special_tokens(special)
    if kind == "gemma3":
        inner.add_tokens(breaks)
        marks = {"image_token": words[IMAGE], "boi_token": words[START], "eoi_token": words[END]}
        tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=inner, pad_token="w0", extra_special_tokens=marks
        )
        images = transformers.Gemma3ImageProcessor(size={"height": 8, "width": 8})
        transformers.Gemma3Processor(images, tokenizer, image_seq_length=4).save_pretrained(folder)
        return
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="w0")
    sizes = {"patch_size": 2, "size": {"shortest_edge": 16, "longest_edge": 256}}
    is_older = kind == "qwen2_5_vl"
    whole = transformers.Qwen2_5_VLProcessor if is_older else transformers.Qwen3VLProcessor
    videos = transformers.Qwen2VLVideoProcessor if is_older else transformers.Qwen3VLVideoProcessor
    images = transformers.Qwen2VLImageProcessor(**sizes)
    whole(images, tokenizer, videos(**sizes)).save_pretrained(folder)
