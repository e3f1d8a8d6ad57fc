"""`python -m tests.test_refused_settings` writes docs/refused-settings.md from the code."""

from pathlib import Path

from pgkit.families import refused
from pgkit.integrations import refused_verl
from pgkit.refusals import Refusal
from pgkit.training import refused_model, refused_muon, refused_optimizer

PAGE = Path(__file__).parents[1] / "docs" / "refused-settings.md"
INTRODUCTION = """\
<!-- Written by `python -m tests.test_refused_settings` from the tables in the code. -->

# Refused settings

pgkit refuses a setting that Megatron would ignore, get wrong or fail on. Every member gets a
`ConfigError` before the first step, with the setting's name and value and the text shown here.
A number or a flag that is given as a string in a `TransformerConfig`, and a misspelled choice, are
refused too. So is whatever Megatron's own constructors refuse.
"""
EMPTY = (None, {}, [])
SECTIONS = {
    "Any model": refused_model.ANY_MODEL,
    "A model under pipeline parallelism": refused_model.IN_A_PIPELINE,
    "A model with experts": refused_model.WITH_EXPERTS,
    "A hybrid model": refused_model.IN_A_HYBRID,
    "By the layers that a model has": refused_model.BY_THE_LAYERS,
    "A model that is trained": refused_model.IN_TRAINING,
    "By `train_step`, but not by a loop of your own": refused_model.IN_TRAIN_STEP,
    "The optimizer": refused_optimizer.NOT_BUILT
    + refused_optimizer.OUT_OF_RANGE
    + refused_optimizer.BY_THE_MODEL,
    "With Muon": refused_muon.WITH_MUON,
    "`ddp_config`": refused_optimizer.ANY_DDP + refused_optimizer.DDP_BY_THE_MODEL,
    "A Hugging Face config": refused.IN_THE_CONFIG,
    "By `convert_config` and `from_pretrained`, unless the family sets it": refused.IN_A_CONVERSION,
    "By `save_pretrained`, as are those above, unless the family sets it": refused.IN_AN_EXPORT,
    "verl": refused_verl.REFUSED,
}


def page():
    lines = [INTRODUCTION]
    for title, table in SECTIONS.items():
        by_reason = {}
        for row in table:
            values = [f"`{value!r}`" for value in row.allowed or () if value not in EMPTY]
            unless = f" (other than {' or '.join(values)})" if values else ""
            names = [f"`{name}`{unless}" for name in row.names.split()]
            by_reason.setdefault(row.reason, []).extend(names)
        lines += [f"## {title}\n", "| setting | the error says |", "| --- | --- |"]
        lines += [f"| {', '.join(names)} | {reason}. |" for reason, names in by_reason.items()]
        lines.append("")
    return "\n".join(lines)


def test_the_page_is_current_and_has_every_table():
    assert PAGE.read_text() == page()
    shown = [row for table in SECTIONS.values() for row in table]
    for module in (refused, refused_model, refused_muon, refused_optimizer, refused_verl):
        for name, table in vars(module).items():
            is_table = isinstance(table, tuple) and any(isinstance(row, Refusal) for row in table)
            if is_table and not name.startswith("_"):
                assert all(row in shown for row in table), name


if __name__ == "__main__":
    PAGE.write_text(page())
