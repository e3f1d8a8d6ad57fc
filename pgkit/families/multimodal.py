"""The models that load with their vision tower, and their configs in both directions. Pure."""

from collections.abc import Mapping
from typing import Any

import attrs

from pgkit.arguments import Json
from pgkit.errors import ConfigError
from pgkit.families.fields import config_dict, head_class
from pgkit.families.limits import PREDICTION_COUNTS
from pgkit.families.reads import Fields
from pgkit.families.writing import NOT_EXPORTED, PART_OF

_ROTARY = ("rope_scaling", "rope_parameters")
_OLDER_NAMES = ("rope_theta", "rope_local_base_freq", "rope_scaling", "num_experts")
_NESTED = {"model.": "model.language_model."}
_VISUAL = {"": ("model.visual.", "visual.")}


@attrs.frozen(eq=False)
class MultimodalFamily:
    """A language model of a family that pgkit knows, beside a tower from transformers.

    Attributes:
        text: The family that computes what its language model does on text.
        model_class: The whole model in transformers.
        tower_class: The tower there, in the same module.
        defaults: Those of its text config that are not the `text` family's.
        fixed: What its language model does, whatever the config says.
        text_names: For a start of a text model's weight names, the one in its makers' files.
        tower_names: For a start of the tower's own names, those in files, the makers' first.
        sections: The default `mrope_section`, if tokens have a time, a row and a column.
        timed: Whether a video is one run of tokens, whose time is in seconds, and the sections
            follow each other. If not, each frame is a run, and the sections are interleaved.
        fuses_experts: Whether files hold a layer's experts in two tensors, with inputs first.
    """

    text: str
    model_class: str
    tower_class: str
    defaults: Json = attrs.Factory(dict)
    fixed: Json = attrs.Factory(dict)
    text_names: Mapping[str, str] = _NESTED
    tower_names: Mapping[str, tuple[str, ...]] = _VISUAL
    sections: tuple[int, ...] = ()
    timed: bool = False
    fuses_experts: bool = False

    @property
    def tower_prefixes(self) -> tuple[str, ...]:
        return tuple(name for names in self.tower_names.values() for name in names)


_QWEN3: Json = {"max_position_embeddings": 128000, "rope_theta": 5e5}
_SIGLIP = ("vision_tower.vision_model.", "vision_tower.")
MULTIMODAL = {
    "qwen3_5": MultimodalFamily(
        "qwen3_5_text",
        "Qwen3_5ForConditionalGeneration",
        "Qwen3_5VisionModel",
        sections=(11, 11, 10),
    ),
    "qwen3_5_moe": MultimodalFamily(
        "qwen3_5_moe_text",
        "Qwen3_5MoeForConditionalGeneration",
        "Qwen3_5MoeVisionModel",
        sections=(11, 11, 10),
    ),
    "qwen2_5_vl": MultimodalFamily(
        "qwen2",
        "Qwen2_5_VLForConditionalGeneration",
        "Qwen2_5_VisionTransformerPretrainedModel",
        {"num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6}
        | {"max_window_layers": 80},
        text_names={},
        tower_names={"": ("visual.", "model.visual.")},
        sections=(16, 24, 24),
        timed=True,
    ),
    "qwen3_vl": MultimodalFamily(
        "qwen3",
        "Qwen3VLForConditionalGeneration",
        "Qwen3VLVisionModel",
        _QWEN3,
        {"use_sliding_window": False},
        sections=(24, 20, 20),
    ),
    "qwen3_vl_moe": MultimodalFamily(
        "qwen3_moe",
        "Qwen3VLMoeForConditionalGeneration",
        "Qwen3VLMoeVisionModel",
        _QWEN3
        | {"num_key_value_heads": 16, "moe_intermediate_size": 1408, "num_experts_per_tok": 4},
        {"use_sliding_window": False, "norm_topk_prob": True},
        sections=(24, 20, 20),
        fuses_experts=True,
    ),
    "gemma3": MultimodalFamily(
        "gemma3_text",
        "Gemma3ForConditionalGeneration",
        "Gemma3MultiModalProjector",
        text_names={"model.": "language_model.model.", "lm_head.": "language_model.lm_head."},
        tower_names={
            "vision_tower.": (*_SIGLIP, *(f"model.{name}" for name in _SIGLIP)),
            "multi_modal_projector.": ("multi_modal_projector.", "model.multi_modal_projector."),
        },
    ),
}


def multimodal_family(whole: Json) -> MultimodalFamily:
    if (family := MULTIMODAL.get(str(whole.get("model_type")))) is None:
        raise Fields(whole).refuse(
            "model_type",
            f"does not load with a vision tower. Those that do are {', '.join(MULTIMODAL)}. For a "
            "language model alone, pass one collection as groups=, and leave vision= out.",
        )
    return family


def _text_fields(whole: Json) -> Json:
    """Qwen2.5-VL's makers put them beside the others."""
    text = whole.get("text_config")
    return text if isinstance(text, dict) else whole


def text_config(whole: Json) -> Json:
    """The config of the language model, as one of its `text` family. It keeps `whole`."""
    family = multimodal_family(whole)
    if head_class(whole):
        raise Fields(whole).refuse(
            "architectures", f"is not supported with a vision tower. Use a {family.model_class}."
        )
    if not isinstance(whole.get("vision_config"), dict):
        raise ConfigError("The config lacks vision_config. Pass a model's whole config.")
    text: Json = family.defaults | _text_fields(whole) | family.fixed | {"model_type": family.text}
    for name in ("vision_config", "text_config"):
        text.pop(name, None)
    for name in (name for name in _ROTARY if isinstance(text.get(name), dict)):
        text[name] = {
            key: "default" if value == "mrope" else value
            for key, value in text[name].items()
            if not key.startswith("mrope_")
        }
    # transformers 4 saved Qwen2.5-VL's tying only among the text's fields.
    tied = {"tie_word_embeddings": True} if family.timed and text.get("tie_word_embeddings") else {}
    named = {name: whole[name] for name in ["transformers_weights"] if name in whole}
    return config_dict(whole | tied | {"text_config": text}) | named | {PART_OF: whole}


def _sections(whole: Json) -> Any:
    own = _text_fields(whole)
    rotary = own.get("rope_scaling") or own.get("rope_parameters") or {}
    return rotary.get("mrope_section", list(multimodal_family(whole).sections))


def rotary_axes(whole: Json, frequencies: int) -> list[int]:
    """For each rotary frequency, what it turns by: 0 is the time, 1 the row and 2 the column."""
    sections, timed = _sections(whole), multimodal_family(whole).timed
    valid = isinstance(sections, list) and len(sections) == 3
    valid = valid and all(type(size) is int and size >= 0 for size in sections)
    if not valid or (timed and sum(sections) != frequencies):
        raise ConfigError(
            f"mrope_section={sections!r} does not fit the model. Give three counts "
            f"that add up to {frequencies}, the number of its rotary frequencies."
        )
    if timed:
        return [axis for axis, size in enumerate(sections) for _ in range(size)]
    return [n % 3 if n < 3 * sections[n % 3] else 0 for n in range(frequencies)]


def whole_config(whole: Json, text: Json) -> Json:
    """`whole`, with what an export changes. `text` is what the language model's would write."""
    family, own = multimodal_family(whole), _text_fields(whole)
    changed = {name: text[name] for name in PREDICTION_COUNTS if name in own}
    # transformers 4 reads the tying among the text's fields, and 5 among the whole model's.
    changed |= {name: text[name] for name in ["tie_word_embeddings"] if name in text}
    if text.get("attention_dropout") != own.get("attention_dropout"):
        changed["attention_dropout"] = text["attention_dropout"]
    if own.get("rope_parameters") and not own.get("rope_scaling"):  # as transformers 4 reads them
        changed |= {name: text[name] for name in _OLDER_NAMES if name in text}
        if family.sections and not family.text.endswith("_text"):
            scaling = {"rope_type": "default", "mrope_section": _sections(whole)}
            scaling |= {} if family.timed else {"mrope_interleaved": True}
            changed["rope_scaling"] = scaling | (text.get("rope_scaling") or {})
    dtypes = {name: text[name] for name in ("dtype", "torch_dtype")}

    def exported(part: Json) -> Json:
        kept = {name: value for name, value in part.items() if name not in NOT_EXPORTED}
        return kept | {name: value for name, value in dtypes.items() if name in part}

    parts = changed if own is whole else {"text_config": exported(own) | changed}
    parts |= {"vision_config": exported(whole["vision_config"])}
    return exported(whole) | parts | dtypes | {"architectures": [family.model_class]}
