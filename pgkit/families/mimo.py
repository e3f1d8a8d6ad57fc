"""MiMo: Qwen2, with a layer of multi-token prediction."""

import attrs

from pgkit.families import qwen2

_LAYER = "model.mtp_layers.{number}"
_PARTS = {"enorm": "token_layernorm", "hnorm": "hidden_layernorm", "eh_proj": "input_proj"}
_PARTS |= {"final_layernorm": "final_layernorm"}
FAMILY = attrs.evolve(
    qwen2.FAMILY,
    model_type="mimo",
    model_class="MiMoForCausalLM",
    defaults={**qwen2.FAMILY.defaults, "num_nextn_predict_layers": 0},
    prediction_names={"transformer_layer": _LAYER}
    | {part: f"{_LAYER}.{name}" for part, name in _PARTS.items()},
    predicts_hidden_first=True,
)
