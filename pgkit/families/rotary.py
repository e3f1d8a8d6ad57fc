"""A config's rotary settings under Megatron's names."""

import math
from collections.abc import Mapping
from typing import Any

import attrs

from pgkit.arguments import Json, number_spelled
from pgkit.errors import ConfigError
from pgkit.families.family import Family
from pgkit.families.reads import NO_EQUIVALENT, Fields

_TYPE_KEYS = {"type", "rope_type"}
# Megatron builds these three into its llama3 scaling.
_LLAMA3 = {"low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 8192}
_KEEP_THE_BASE = (
    "Under transformers 5, setting rope_scaling replaces all of rope_parameters. Update "
    "rope_parameters instead, so that rope_theta and its other entries stay."
)


@attrs.frozen(eq=False)
class Rotary:
    """`gpt` has arguments of `GPTModel`, and `yarn` what that reads from its config."""

    given: Fields
    gpt: dict[str, Any]
    yarn: Json = attrs.Factory(dict)

    def latent_fields(self) -> Json:
        """Latent attention makes its own embedding, from these fields of its config."""
        fields: Json = {"rotary_base": self.gpt["rotary_base"], "apply_rope_fusion": False}
        if self.given.get("rope_type") == "default":
            return fields | {"rope_type": "rope", "rotary_scaling_factor": 1}
        if not self.yarn or not self.yarn["yarn_correction_range_round_to_int"]:
            name = "truncate" if self.yarn else "rope_type"
            raise self.given.refuse(name, f"{NO_EQUIVALENT} Latent attention takes plain YaRN.")
        fields |= {name.removeprefix("yarn_"): value for name, value in self.yarn.items()}
        del fields["correction_range_round_to_int"]
        # mscale_all_dim also scales the softmax, even where transformers leaves it out of the rest.
        slope = 0.1 * math.log(max(fields["rotary_scaling_factor"], 1))
        whole = self.given.number("mscale_all_dim", 0, zero=True)
        if slope and whole != fields["mscale_all_dim"]:
            fields["mscale"] = ((1 + slope * fields["mscale"]) * (1 + slope * whole) - 1) / slope
        return fields | {"rope_type": "yarn", "mscale_all_dim": whole}


def refuse_lost_base(given: Json) -> None:
    """transformers 5 keeps the base among the other rotary settings, so an override drops it.

    `given` is a config without its family's defaults.
    """
    if not isinstance(newer := given.get("rope_parameters"), dict):
        return
    needed = ["rope_theta"] + (["rope_local_base_freq"] if "sliding_attention" in newer else [])
    if any(name not in _bases(given) for name in needed):
        raise Fields(given).refuse("rope_parameters", f"lacks rope_theta. {_KEEP_THE_BASE}")


def refuse_default_base(given: Json, defaults: Mapping[str, object], original: Json) -> None:
    """Refuse a config that stands in place of `original`, and leaves out a base that matters."""
    for name, base in _bases(original).items():
        if name not in _bases(given) and number_spelled(base) != defaults.get(name, base):
            raise ConfigError(
                f"hf_config lacks {name}, which is {base} in the model's config.json. Give it. "
                f"{_KEEP_THE_BASE}"
            )


def _bases(config: Json) -> Json:
    """The bases that a config states anywhere, under the names that transformers 4 has for them."""

    def inside(holder: object, name: str) -> Any:
        return holder.get(name) if isinstance(holder, dict) else None

    newer = config.get("rope_parameters")
    holders = (config, newer, config.get("rope_scaling"), inside(newer, "full_attention"))
    stated = [("rope_theta", inside(holder, "rope_theta")) for holder in holders]
    stated += [
        ("rope_local_base_freq", config.get("rope_local_base_freq")),
        ("rope_local_base_freq", inside(inside(newer, "sliding_attention"), "rope_theta")),
    ]
    return {name: base for name, base in stated if base is not None}


def rope_fields(fields: Fields) -> Fields:
    """A config's rotary settings, wherever it keeps them."""
    name = "rope_scaling" if fields.get("rope_scaling") else "rope_parameters"
    given = fields.get(name) or {}
    if not isinstance(given, dict) or any(isinstance(value, dict) for value in given.values()):
        raise fields.refuse(name, "is not one set of rotary settings. Give one for all layers.")
    if name == "rope_scaling" and len({str(given[key]) for key in _TYPE_KEYS & given.keys()}) > 1:
        raise Fields(given, f"{name}.").refuse(
            "type",
            f"and rope_type={given['rope_type']!r} differ, and versions of transformers disagree "
            "on which counts. Keep one of them.",
        )
    context = "original_max_position_embeddings"
    inherited = {key: fields.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    inherited |= {
        context: fields.get("max_position_embeddings"),
        "rope_type": given.get("type", "default"),
    }
    overriding = {context: fields.get(context)} if fields.get(context) else {}
    return Fields(inherited | given | overriding, prefix=f"{name}.")


def read_rotary(fields: Fields, family: Family) -> Rotary:
    rope = rope_fields(fields)
    share = rope.number("partial_rotary_factor", 1)
    if share > 1 or (share < 1 and "partial_rotary_factor" not in family.defaults):
        raise rope.refuse("partial_rotary_factor", "is not part of this family. Leave it out.")

    gpt = {"position_embedding_type": "rope", "rotary_base": rope.number("rope_theta")}
    gpt |= {"rotary_percent": share} if share < 1 else {}
    # rope_scaling hides all of rope_parameters, which is where transformers 5 keeps the base.
    if isinstance(newer := fields.get("rope_parameters"), dict):
        hidden = Fields(newer, prefix="rope_parameters.")
        if hidden.number("rope_theta", rope.number("rope_theta")) != gpt["rotary_base"]:
            raise hidden.refuse(
                "rope_theta",
                f"is hidden by rope_scaling, which makes it {gpt['rotary_base']:g}. "
                "Move the scaling into rope_parameters.",
            )
    longest = fields.count("max_position_embeddings")
    match rope.get("rope_type"):
        case "default":
            return Rotary(rope, gpt)
        case "linear":
            return Rotary(rope, gpt | {"seq_len_interpolation_factor": rope.number("factor")})
        case "llama3":
            for key, built_in in _LLAMA3.items():
                if rope.number(key) != built_in:
                    raise rope.refuse(key, f"{NO_EQUIVALENT} It takes only {built_in}.")
            scaling = {"rope_scaling": True, "rope_scaling_factor": rope.number("factor")}
            return Rotary(rope, gpt | scaling)
        case "yarn" if share < 1:
            raise rope.refuse("rope_type", f"{NO_EQUIVALENT} Its YaRN turns whole heads only.")
        case "yarn":
            return Rotary(rope, gpt | {"position_embedding_type": "yarn"}, _yarn(rope, longest))
        case kind if kind in family.own_rotary:
            return Rotary(rope, {"position_embedding_type": "none"})
    raise rope.refuse("rope_type", f"{NO_EQUIVALENT} It takes default, linear, llama3 and yarn.")


def _yarn(rope: Fields, longest: int) -> dict[str, object]:
    original = rope.count("original_max_position_embeddings")
    factor = rope.number("factor", longest / original)
    # Megatron scales attention by (1 + 0.1 * mscale * ln factor) / (the same of mscale_all_dim).
    scales = rope.number("mscale", 0, zero=True), rope.number("mscale_all_dim", 0, zero=True)
    if not all(scales):
        scales = 1.0, 0.0
    if rope.get("attention_factor") is not None:
        excess = rope.number("attention_factor") - 1
        if excess and factor <= 1:
            raise rope.refuse("attention_factor", f"{NO_EQUIVALENT} Give a factor above 1.")
        scales = excess and excess / (0.1 * math.log(factor)), 0.0
    return {
        "yarn_rotary_scaling_factor": factor,
        "yarn_original_max_position_embeddings": original,
        "yarn_beta_fast": rope.number("beta_fast", 0, zero=True) or 32.0,
        "yarn_beta_slow": rope.number("beta_slow", 0, zero=True) or 1.0,
        "yarn_mscale": scales[0],
        "yarn_mscale_all_dim": scales[1],
        "yarn_correction_range_round_to_int": rope.flag("truncate", "truncate" not in rope.values),
    }
