import json
import os
import re
import subprocess
import sys
import tomllib
from functools import partial
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from pgkit.cli import main
from pgkit.doctor import installation
from pgkit.doctor.lanes import LANES, SUPPORTED, Lane
from tests.cli.test_doctor import AS_A_RANK, Start, by_hand, put_on_path
from tests.ports import reserved_port

ROOT = Path(__file__).parents[2]
EMPTY_ENGINE = "raise RuntimeError('an empty meta package')"
ABSENT = dict.fromkeys(("transformers", "transformer-engine", "apex"))


def install(folder, distribution, version, module, source):
    path = folder / module
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(source)
    info = folder / f"{distribution.replace('-', '_')}-{version}.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Name: {distribution}\nVersion: {version}\n")


def doctor_with(folder, flags, **environment):
    path = os.pathsep.join([str(folder), *sys.path])
    done = subprocess.run(
        [sys.executable, "-m", "pgkit", "doctor", *flags.split()],
        env=os.environ | {"PYTHONPATH": path} | environment,
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert (done.returncode, "Traceback" in done.stderr) == (1, False), done.stderr
    return done.stdout


@pytest.mark.slow
@pytest.mark.newest
def test_an_engine_that_raises_on_import_is_named_once(tmp_path):
    install(tmp_path, "transformer-engine", "2.21.0", "transformer_engine.py", EMPTY_ENGINE)
    report = json.loads(doctor_with(tmp_path, "--nproc 2 --json"))
    assert (report["ok"], report["versions"]["transformer-engine"]) == (False, "2.21.0")
    [problem] = report["problems"]
    assert problem["kind"] == "broken"
    assert "transformer-engine 2.21.0 is installed but cannot be imported" in problem["message"]
    assert "an empty meta package" in problem["message"]


@pytest.mark.slow
def test_a_rank_without_megatron_still_comes_to_the_roll_call(tmp_path):
    (tmp_path / "megatron").mkdir()
    (tmp_path / "megatron/__init__.py").touch()
    install(tmp_path, "megatron-core", "0.18.2", "megatron/core.py", "import undeclared")
    with reserved_port() as port:
        seat = AS_A_RANK | {"WORLD_SIZE": "1", "MASTER_PORT": port}
        [problem] = json.loads(doctor_with(tmp_path, "--json --backend gloo", **seat))["problems"]
    assert (problem["kind"], problem["ranks"]) == ("broken", [0])
    assert "megatron-core 0.18.2 imports undeclared, which is not installed" in problem["message"]


def test_a_torch_that_cannot_be_imported_is_named(tmp_path):
    install(tmp_path, "torch", "2.9.1", "torch.py", "raise OSError('libcudnn.so is missing')")
    printed = doctor_with(tmp_path, "", **AS_A_RANK)
    assert "torch 2.9.1 is older than pgkit supports" in printed
    assert "torch cannot be imported. Install it again. (OSError: libcudnn.so" in printed


def test_the_one_broken_rank_is_named_to_the_others(tmp_path):
    install(tmp_path, "transformer-engine", "2.21.0", "transformer_engine.py", EMPTY_ENGINE)
    install(tmp_path, "apex", "0.1", "apex.py", "")
    broken = Start(before=partial(put_on_path, str(tmp_path)))
    first, _, third = by_hand(Start("--json"), broken, Start())
    assert first.problems == [("broken", [1]), ("disagrees", [1])]
    assert "transformer-engine is 2.21.0, but absent on 0, 2; apex is 0.1, but" in third.err


def test_without_ranks_it_still_lists_the_versions(capsys, monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    assert main(["doctor"]) == 2
    printed = " ".join(capsys.readouterr().out.split())
    assert all(f"{name} " in printed for name in ("python", "megatron-core", "transformers"))


@pytest.mark.newest
@pytest.mark.patches
def test_a_working_installation_is_not_called_broken():
    assert installation.check_installation().broken == []


def test_the_lanes_are_those_that_are_pinned():
    pinned = set()
    for path in (ROOT / "requirements").glob("*.txt"):
        found = re.findall(r"^(torch|megatron-core)==(\d+)\.(\d+)", path.read_text(), re.MULTILINE)
        minors = {name: (int(major), int(minor)) for name, major, minor in found}
        if len(minors) == 2:
            pinned.add(Lane(minors["torch"], minors["megatron-core"]))
    assert pinned == {lane for lane in LANES if not lane.short}
    (minors,) = re.findall(r"^MINORS := (.*)", (ROOT / "Makefile").read_text(), re.MULTILINE)
    short = {tuple(map(int, version.split(".")[:2])) for version in minors.split()}
    assert short == {lane.megatron for lane in LANES if lane.short}


@pytest.mark.parametrize(
    ("torch", "megatron", "others", "broken", "warning"),
    [
        ("2.11.0+cu130", "0.18.2", {}, None, None),
        ("2.11.0a0+git1", "0.20.0rc1", {}, None, None),
        ("2.16.0", "0.20.1", {}, None, "reads torch.jit.script"),
        ("2.14.0", "0.21.0", {}, None, "untested. pgkit's tests run megatron-core 0.21 on torch"),
        ("2.13.0", "0.21.0", {}, None, "torch 2.13.0 with megatron-core 0.21.0 is supported but"),
        ("2.9.1", "0.16.1", {}, "Install 'torch>=2.10'", None),
        ("2.13.0", "0.16.0", {}, "Install 'megatron-core>=0.16.1'", None),
        ("2.17.0.dev1", "0.21.0", {}, None, "Install 'torch<2.17'"),
        ("2.16.0", "0.22.0", {}, None, "megatron-core 0.22.0 is newer"),
        ("2.16.0", "unknown", {}, None, None),
        ("2.16.0", "0.21.0", {"transformers": "4.40.0"}, None, "Only pgkit.hf needs it"),
        ("2.16.0", "0.21.0", {"apex": "0.1"}, None, "apex 0.1 is untested on a GPU"),
    ],
)
def test_combinations(torch, megatron, others, broken, warning):
    versions = ABSENT | {"torch": torch, "megatron-core": megatron} | others
    for judge, words in ((installation.too_old, broken), (installation.untested, warning)):
        assert [words in found for found in judge(versions)] == ([True] if words else [])


def test_the_supported_ranges_are_those_that_the_package_declares():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    listed = map(Requirement, project["dependencies"] + project["optional-dependencies"]["hf"])
    declared = {
        requirement.name: requirement.specifier for requirement in listed if not requirement.marker
    }
    for name, bounds in SUPPORTED.items():
        limits = zip((">=", "<"), bounds, strict=True)
        spelled = ",".join(sign + ".".join(map(str, at)) for sign, at in limits if at)
        assert declared[name] == SpecifierSet(spelled)
