"""A renamed test must not leave a dead line in tests/on_lanes.py."""

from pathlib import Path

from tests.on_lanes import _ONLY_ON, LANES


def test_each_entry_names_a_test_and_known_lanes():
    for lanes, starts in _ONLY_ON.items():
        assert set(lanes.split()) <= set(LANES)
        for start in starts:
            path, _, test = start.partition("::")
            assert (found := Path(__file__).parent / path).exists(), start
            assert not test or f"def {test.partition('[')[0]}" in found.read_text(), start
