import json
import re
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from rich.console import Console
from rich.text import Text

from pgkit import Layout
from pgkit.cli import main

EXAMPLE = "--world-size 64 --tp 8 --pp 2 --ep 4 --gpus-per-node 8"
LARGE = "--world-size 16384 --tp 8 --cp 2 --pp 8 --ep 8"


@pytest.fixture
def layout_command(capsys, monkeypatch):
    for name in ("FORCE_COLOR", "NO_COLOR", "COLORTERM", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("COLUMNS", "100")

    def run(flags):
        assert main(["layout", *flags.split()]) == 0
        return capsys.readouterr().out

    return run


def test_in_colour_the_ranks_of_a_group_share_a_background(layout_command, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm-256color")
    text = Text.from_ansi(layout_command(f"{EXAMPLE} --role ep"))
    by_colour = {}
    for segment in text.render(Console()):
        if segment.style and segment.style.bgcolor:
            by_colour.setdefault(segment.style.bgcolor, []).extend(map(int, segment.text.split()))
    assert tuple(map(tuple, by_colour.values())) == Layout(64, tp=8, pp=2, ep=4).groups("ep")


@pytest.mark.parametrize(
    "environment",
    [
        {},
        {"FORCE_COLOR": "1", "TERM": "xterm-256color", "NO_COLOR": "1"},
        {"FORCE_COLOR": "1", "TERM": "xterm"},
    ],
)
def test_without_enough_colours_cells_name_their_group(layout_command, monkeypatch, environment):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    shown = Text.from_ansi(
        layout_command("--world-size 8 --tp 2 --gpus-per-node 4 --role dp")
    ).plain
    assert re.search(r"node 0 +0:0 1:1 2:0 3:1 *\nnode 1 +4:0 5:1 6:0 7:1", shown)


@pytest.mark.parametrize("width", [30, 60, 200])
def test_a_large_layout_is_short_and_loses_no_cell(layout_command, monkeypatch, width):
    monkeypatch.setenv("COLUMNS", str(width))
    shown = layout_command(LARGE)
    assert len(shown.splitlines()) < 130
    assert max(map(len, shown.splitlines())) <= width
    drawn = len(re.findall(r"\d+:\d+", shown))
    left_out = sum(int(n.replace(",", "")) for n in re.findall(r"\.\.\. ([\d,]+) ranks", shown))
    assert drawn + left_out == 6 * 16_384


def test_one_ranks_groups(layout_command):
    shown = layout_command(f"{EXAMPLE} --rank 41")
    assert "Rank 41 is GPU 1 of node 5." in shown
    assert re.search(r"\nep +1 +4 +4 +33, 41, 49, 57", shown)
    assert re.search(r"\npos_embd +not a member", shown)
    assert re.findall(r"\[ ?(\d+)\]", layout_command(f"{EXAMPLE} --rank 41 --role pp")) == [
        "9",
        "41",
    ]


def test_json(layout_command):
    data = json.loads(layout_command("--world-size 8 --tp 4 --pp 2 --gpus-per-node 2 --json"))
    assert Layout.from_dict(data["layout"]) == Layout(8, tp=4, pp=2)
    assert (data["version"], data["nodes"], data["dp"]) == (1, 4, 1)
    assert data["groups"]["pp"] == [[0, 4], [1, 5], [2, 6], [3, 7]]
    assert [warning.split()[0] for warning in data["warnings"]] == ["tp", "expt_tp"]

    data = json.loads(layout_command(f"{EXAMPLE} --rank 41 --role pp pos_embd --json"))
    assert data["group_of"] == {"pp": [9, 41], "pos_embd": None}
    assert (data["node"], data["coords"]["pp"], data["coords"]["ep"]) == (5, 1, 1)


def test_warns_only_when_tp_crosses_nodes(layout_command):
    assert "Warning" not in layout_command(EXAMPLE)
    assert "Warning: tp crosses nodes" in layout_command(f"{EXAMPLE} --gpus-per-node 4")


def test_svg_is_the_notebooks_picture(layout_command, tmp_path):
    layout_command(f"{EXAMPLE} --svg {tmp_path / 'a.svg'}")
    assert (tmp_path / "a.svg").read_text() == Layout(64, tp=8, pp=2, ep=4)._repr_svg_()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--world-size 12 --tp 4 --pp 2", "World sizes 8 and 16 fit"),
        ("--tp 2 --rank 2", "Rank 2 is not in"),
        ("--gpus-per-node 0", "--gpus-per-node=0 is out of range"),
        ("--role tpp", "Did you mean 'tp'"),
        ("--role hcp", "has no groups"),
        ("--world-size 100000000", "at most 262144"),
        ("--svg absent/a.svg", "cannot be written"),
        ("--model absent.json", "Cannot read absent.json"),
        ("--model absent.json --rank 0", "without --model"),
        ("--model absent.json --tp 0", "tp=0 is out of range"),
    ],
)
def test_bad_flags_get_a_message(flags, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["layout", *flags.split()]) == 2
    printed = capsys.readouterr()
    assert message in printed.err
    assert not printed.out


def test_the_command_loads_neither_torch_nor_megatron():
    program = (
        "import sys, pgkit; assert 'pgkit.layout.drawing.svg' not in sys.modules\n"
        f"from pgkit.cli import main; main(['layout', *{LARGE.split()}])\n"
        "assert not {'torch', 'megatron'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True, stdout=subprocess.DEVNULL)


def test_a_reader_that_stops_early_causes_no_traceback():
    program = f"from pgkit.cli import main; main(['layout', '--json', *{LARGE.split()}])"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as command:
        assert command.stdout.read(1) == b"{"
        command.stdout.close()
        assert not command.stderr.read()


MODULES = "--world-size 4 --module vision --module language --ranks 2-5 --tp 2"


def test_each_module_is_drawn_with_the_flags_that_follow_it(layout_command, tmp_path):
    layouts = {"vision": Layout(4), "language": Layout(tp=2, ranks=range(2, 6))}
    modules = json.loads(layout_command(f"{MODULES} --json"))["modules"]
    assert {name: Layout.from_dict(own["layout"]) for name, own in modules.items()} == layouts

    shown = layout_command(f"{MODULES} --role dp --svg {tmp_path / 'modules.svg'}")
    assert re.search(r"(?s)vision: ranks 0-3.*0:0 1:0 2:0 3:0.*language: ranks 2-5.*2:0 3:1", shown)
    drawn = {
        part.get("data-module"): [int(text) for text in part.itertext() if text.isdigit()]
        for part in ElementTree.parse(tmp_path / "modules.svg").findall("{*}g")
    }
    assert drawn == {name: list(layout.ranks) for name, layout in layouts.items()}
    shown = layout_command(f"{MODULES} --rank 5")
    assert re.search("(?s)Rank 5 is not a member.*language.*Rank 5 is GPU 5", shown)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--module vision", "vision is given twice"),
        ("--pp 3", "In --module language: "),
        ("--ranks 5-2", "--ranks '5-2' cannot be used"),
        ("--rank 6", "Rank 6 is in no module"),
        ("--role hcp", "No module has groups for 'hcp'"),
        ("--model config.json", "Leave out --module"),
    ],
)
def test_bad_modules_are_refused(capsys, flags, message):
    assert main(["layout", *MODULES.split(), *flags.split()]) == 2
    assert message in capsys.readouterr().err
