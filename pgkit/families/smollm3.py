"""SmolLM3: Llama with some layers that have no rotary embedding."""

from pgkit.arguments import Json
from pgkit.families.architecture import Architecture
from pgkit.families.family import Family
from pgkit.families.reads import Fields


def _lacks_rotary(config: Json, layer: int) -> bool:
    fields = Fields(config)
    if not (listed := fields.items("no_rope_layers")):
        return (layer + 1) % fields.count("no_rope_layer_interval") == 0
    if layer >= len(listed) or listed[layer] not in (0, 1):
        raise fields.refuse("no_rope_layers", "is not valid. Give a 0 or a 1 for each layer.")
    return not listed[layer]  # despite its name, the list has 1 for a layer with rotary embedding


def _settings(config: Json, model: Architecture) -> Json:
    return {"no_rope_freq": [int(_lacks_rotary(config, n)) for n in range(model.layers)]}


FAMILY = Family(
    "smollm3",
    "SmolLM3ForCausalLM",
    {"num_key_value_heads": 4, "max_position_embeddings": 32768, "rope_theta": 2e6}
    | {"attention_bias": False, "mlp_bias": False, "tie_word_embeddings": True}
    | {"use_sliding_window": False, "sliding_window": None, "pad_token_id": 128004}
    | {"no_rope_layers": None, "no_rope_layer_interval": 4},
    window=_lacks_rotary,
    settings=_settings,
)
