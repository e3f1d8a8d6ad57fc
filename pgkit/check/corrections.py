"""Which of pgkit's corrections may bear on a difference. A second check shows whether they do."""

import re

from pgkit.check.records import Report
from pgkit.check.verdict import Difference

# The settings of a config that a verdict may speak of.
TRAITS = (
    "multi_latent_attention",
    "moe_z_loss_coeff",
    "moe_expert_capacity_factor",
    "sequence_parallel",
)


def bearing_on(found: Difference, reports: list[Report]) -> tuple[str, ...]:
    traits = set().union(*(report.traits for report in reports))
    tp, cp = (reports[0].size(role) > 1 for role in ("tp", "cp"))
    first = found.parameters[0] if found.parameters else ""
    is_backward = found.kind in ("gradient", "output gradient")
    at_the_loss = "." not in found.name and found.kind in ("output", "output gradient")
    smooths = "label_smoothing" in traits
    applies = {
        "label_smoothing": tp and smooths and at_the_loss,
        "labels_with_gathered_logits": tp
        and at_the_loss
        and not smooths
        and found.kind == "output"
        and any(report.vocabularies for report in reports),
        "latent_rotary_key": tp
        and is_backward
        and "multi_latent_attention" in traits
        and "down_proj" in first,
        "replicated_norms": tp and is_backward and re.search("[qk]_layernorm|out_norm", first),
        "split_parameters_in_the_norm": found.kind == "norm" and found.name != "the gradient norm",
        "engine_sinks_under_cp": cp and is_backward and "softmax_offset" in first,
        "z_loss_over_real_tokens": is_backward and "moe_z_loss_coeff" in traits,
    }
    return tuple(name for name, does in applies.items() if does)
