"""Thirty drawn programs that are right raise no alarm."""

import pytest
from hypothesis import Phase, given, seed, settings
from hypothesis import strategies as st

from pgkit import Layout
from pgkit.upstream.megatron.versions import MEGATRON
from tests.check.programs import RECOMPUTATION, Program
from tests.check.warm import check_main

pytestmark = pytest.mark.slow

# Each theme fixes a little, so that every kind of program is among the thirty.
THEMES = [
    ("mpu", "gpt", "tp"),
    ("mpu", "gpt", "vpp"),
    ("mpu", "gpt", "cp"),
    ("mpu", "gpt", "ep"),
    ("mpu", "hybrid", "pp"),
    ("mpu", "own", "vpp"),
    ("own groups", "gpt", "pp"),
    ("own groups", "own", "tp"),
    ("pgkit", "gpt", "ep"),
    ("pgkit", "hybrid", "tp"),
]
EACH = 3


@st.composite
def programs(draw, on, model, axis):
    def maybe():
        return draw(st.booleans())

    has_experts = on != "own groups" and model != "own"
    others = [None, None, None, "dp", "tp", "pp", "cp", *(["ep"] if has_experts else [])]
    axes = {axis, draw(st.sampled_from([each for each in others if each != axis]))} - {None}
    if "vpp" in axes:
        axes = axes - {"pp"}
    sizes = {name: 2 for name in ("tp", "pp", "cp", "ep") if name in axes}
    sizes |= {"pp": 2, "vpp": 2} if "vpp" in axes else {}
    layout = Layout(2 ** len(axes), **sizes)
    dispatchers = st.sampled_from(["alltoall", "allgather"])
    experts = draw(dispatchers) if layout.ep > 1 or (has_experts and maybe()) else None
    # Megatron's own layers have CP only with Transformer Engine, and sequence parallelism too.
    engine = layout.cp > 1 or (layout.tp > 1 and bool(experts)) or maybe()
    may_split_sequences = layout.tp > 1 and (engine or model != "gpt" or on == "pgkit")
    kinds = [None] if model == "hybrid" and MEGATRON < (0, 18) else list(RECOMPUTATION)
    return Program(
        layout,
        on,
        model,
        experts=experts,
        sequence_parallel=may_split_sequences and (bool(experts) or maybe()),
        distributed=maybe(),
        overlap=maybe(),
        recompute=draw(st.sampled_from(kinds)),
        tied=maybe(),
        bf16=maybe(),
        dropout=0.1 * maybe(),
        engine=engine,
        gated=model == "gpt" and maybe(),
        rope=on == "pgkit" or maybe(),
        per_token=on != "pgkit" and maybe(),
    )


def drawn(theme, count):
    found = {}

    @seed(repr(theme))
    @settings(max_examples=count + 5, phases=[Phase.generate])
    @given(programs(*theme))
    def collect(program):
        found[program] = None

    collect()
    return list(found)[1 : count + 1]  # the first always has everything off


@pytest.mark.parametrize("theme", THEMES, ids="-".join)
def test_sound_programs_are_equal(theme):
    programs, alarms = drawn(theme, EACH), []
    assert len(programs) == EACH
    for program in programs:
        verdict = check_main(program, program.layout.world_size)
        if verdict.outcome != "equal" or verdict.compared["steps"] != 2:
            alarms.append(f"{program}\n{str(verdict)[-1000:]}")
    assert not alarms, "\n\n".join(alarms)
