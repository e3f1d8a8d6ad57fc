"""`pgkit check` itself, on programs that would train for ever."""

import functools
import json
from pathlib import Path

import pytest

from pgkit.check import driver
from pgkit.check.program import describe_failure, reference_arguments
from pgkit.cli import main
from pgkit.runner.hangs import Hang, Wait
from pgkit.runner.local import Failure
from tests.check.by_hand import loop
from tests.check.warm import check_main

BY_HAND = str(Path(__file__).with_name("by_hand.py"))


@pytest.mark.slow
def test_it_ends_a_sound_program_and_leaves_its_files(tmp_path, monkeypatch, capfd):
    (saved := tmp_path / "weights.pt").write_text("a real run's")
    monkeypatch.setenv("SAVED", str(saved))
    assert main(["check", "--nproc", "2", "--reference=saves 1", BY_HAND, "saves", "2"]) == 0
    lines = capfd.readouterr().out.splitlines()
    assert lines[0] == "equal: TP 2 gives what the program gives without model parallelism."
    assert lines[1].startswith("  Compared: 2 steps, 6 outputs, 6 gradients of outputs, 4 grad")
    assert len(lines) == 3
    assert saved.read_text() == "a real run's"


@pytest.mark.slow
def test_a_fault_is_status_1_and_json(monkeypatch, capfd):
    def on_warm_ranks(script, words, nproc, **_):
        return check_main(functools.partial(loop, words[0], int(words[1])), nproc)

    monkeypatch.setattr("pgkit.cli.check.check_program", on_warm_ranks)
    assert main(["check", "--nproc", "2", "--json", BY_HAND, "clips its own part", "2"]) == 1
    verdict = json.loads(capfd.readouterr().out)
    assert (verdict["outcome"], verdict["layout"]) == ("differs", "TP 2")
    found = verdict["difference"]
    assert (found["kind"], found["name"], found["ranks"]) == ("gradient", "down.weight", [0, 1])
    assert "clipped" in found["cause"]


@pytest.mark.slow
def test_a_failure_is_status_2_with_its_error(capfd):
    assert main(["check", "--nproc", "1", BY_HAND, "fails", "1"]) == 2
    said = capfd.readouterr().out
    assert said.startswith("cannot compare: The program did not finish")
    assert "Rank 0 failed with ValueError: out of luck" in said


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["absent.py"], "'absent.py' is not a file"),
        (["--steps", "0", BY_HAND], "--steps=0"),
        (["--reference='", BY_HAND], "cannot be split into words"),
    ],
)
def test_bad_arguments_are_refused_before_any_run(words, message, capsys):
    assert main(["check", "--nproc", "2", *words]) == 2
    assert message in capsys.readouterr().err


def test_the_references_flags_are_added_and_other_words_replace():
    assert reference_arguments(["--size", "2"], "--size 1") == ["--size", "2", "--size", "1"]
    assert reference_arguments(["model.tp=2"], "model.tp=1") == ["model.tp=2", "model.tp=1"]
    assert reference_arguments(["2", "a b"], "1 'a b'") == ["1", "a b"]
    assert reference_arguments(["2"], None) == ["2"]


def test_a_hang_is_data_in_json():
    hang = Hang([Wait("barrier", [0, 1], line="train.py:7", ranks=[0], missing=[1])], {1: "exited"})
    verdict = driver.check(lambda job: hang, 2, 2, corrections=False)
    assert "Rank 0 waits in barrier" in str(verdict)
    assert Hang.from_json(json.loads(json.dumps(verdict.to_dict()))["hang"]) == hang


def test_a_flag_after_the_script_gets_the_parsers_words_and_its_place():
    output = "usage: train.py [-h]\ntrain.py: error: unrecognized arguments: --json\n"
    failure, words = Failure(0, 2, "SystemExit: 2"), ["--steps", "9", "--json"]
    assert describe_failure(failure, output, words, is_reference=False).splitlines()[1:] == [
        "train.py: error: unrecognized arguments: --json",
        "Put pgkit's own --json before the script's name.",
    ]
