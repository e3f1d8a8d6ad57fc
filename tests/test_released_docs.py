"""The programs in the last release's docs still run. They are read from the clone's history."""

import subprocess

import pytest

from tests import test_docs

RELEASE = "e42f395"  # 0.2


def git(*words):
    command = ["git", "-C", test_docs.ROOT, *words]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def released_programs():
    try:
        files = git("ls-tree", "-r", "--name-only", RELEASE, "README.md", "docs").splitlines()
    except (FileNotFoundError, subprocess.CalledProcessError):
        return [pytest.param("", "", marks=pytest.mark.skip(f"the clone lacks {RELEASE}"))]
    pages = {name: git("show", f"{RELEASE}:{name}") for name in files if name.endswith(".md")}
    assert pages
    in_todays_docs = [program.values for program in test_docs.PROGRAMS]
    return [
        program for program in test_docs.programs(pages) if program.values not in in_todays_docs
    ]


@pytest.mark.slow
@pytest.mark.parametrize(("how", "code"), released_programs())
def test_a_program_that_todays_docs_have_changed_still_runs(how, code, tmp_path, monkeypatch):
    test_docs.test_example_runs(how, code, tmp_path, monkeypatch)
