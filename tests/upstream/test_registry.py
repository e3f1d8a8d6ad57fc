"""Every patch is in the registry, and a name that upstream drops fails only what needs it."""

import ast
import subprocess
import sys
from pathlib import Path

import megatron.core
import pytest

import pgkit
from pgkit import ConfigError, MissingExtraError
from pgkit.doctor import patches as report
from pgkit.families.extra import extra
from pgkit.upstream import patches
from pgkit.upstream.bindings import temporarily
from pgkit.upstream.megatron.padding import inert_padding

PACKAGE, ROOT = Path(pgkit.__file__).parent, Path(__file__).parents[2]

WITHOUT_NAMES = """
import sys
import pytest, torch.distributed as dist
import pgkit.upstream.megatron
import megatron.core
from megatron.core.distributed import param_and_grad_buffer as buffers
from megatron.core.transformer.moe.router import TopKRouter


def rename(owner, name):
    # As upstream would: its own code goes on working, under the new name.
    setattr(owner, f"{name}_v2", getattr(owner, name))
    delattr(owner, name)
    classes = [each for each in vars(owner).values() if isinstance(each, type)]
    own = [each for each in classes if each.__module__ == owner.__name__]
    for function in (value for each in (owner, *own) for value in vars(each).values()):
        if code := getattr(function, "__code__", None):
            names = tuple(f"{name}_v2" if each == name else each for each in code.co_names)
            function.__code__ = code.replace(co_names=names)


finalizing = sys.modules["megatron.core.distributed.finalize_model_grads"]
rename(TopKRouter, "_apply_expert_bias")  # glue
rename(finalizing, "_allreduce_non_tensor_model_parallel_grads")  # a correction
rename(buffers, "_coalescing_manager")  # speed
del sys.modules["megatron.core.inference.contexts.dynamic_context"].DynamicInferenceContext

from pgkit import Layout, PgkitError, ProcessGroupCollection, checkpoint, hf, training
from pgkit.doctor.installation import check_installation
from tests.models import MOE, build, train

dist.init_process_group("gloo", f"file://{sys.argv[1]}/store", rank=0, world_size=1)
with ProcessGroupCollection.create(Layout(), device="cpu") as groups:
    train(*build(groups, num_layers=1, **MOE), groups, [0])
    with groups.activate():
        assert not hasattr(TopKRouter, "_apply_expert_bias")
    with pytest.raises(PgkitError) as refusal:
        bias = {"moe_router_enable_expert_bias": True, "moe_router_score_function": "sigmoid"}
        build(groups, num_layers=1, **MOE | bias)
dist.destroy_process_group()
version = f"megatron-core {megatron.core.__version__}"
for part in ("expert_bias_with_padding", "TopKRouter._apply_expert_bias", version):
    assert part in str(refusal.value), refusal.value

found = check_installation()
named = {line.split()[2] for line in found.warnings if line.startswith("pgkit's patch")}
assert not found.broken and named == {
    "expert_bias_with_padding", "replicated_norms", "in_place_reductions", "no_dynamic_batching",
    "routers_count_copies",
}, found
"""


def calls_in(path):
    calls = (node.func for node in ast.walk(ast.parse(path.read_text())) if type(node) is ast.Call)
    return {getattr(called, "id", None) or getattr(called, "attr", None) for called in calls}


def test_every_patch_goes_through_the_registry():
    calls = {path.relative_to(PACKAGE): calls_in(path) for path in PACKAGE.rglob("*.py")}
    direct = {str(path) for path, names in calls.items() if "Bindings" in names}
    assert direct == {"upstream/bindings.py", "upstream/patches.py"}
    registering = {"Patch", "patch", "wrapping", "editing"}
    packages = {path.parts[0] for path, names in calls.items() if names & registering}
    assert packages <= set(report.PACKAGES_WITH_PATCHES)
    with pytest.raises(TypeError, match="Register a patch"):
        temporarily(sys, argv=[])


@pytest.mark.newest
@pytest.mark.patches
def test_upstream_has_every_target():
    assert list(report.missing_targets()) == []


def test_the_page_is_current():
    written = (ROOT / "docs/patches.md").read_text()
    assert written == report.page(), "run: python -m pgkit.doctor.patches > docs/patches.md"


def test_each_patch_has_a_reason_and_each_correction_a_test():
    tests = "".join(path.read_text() for path in (ROOT / "tests/upstream").glob("*.py"))
    for each in report.all_patches():
        assert each.reason.endswith("."), each.name
        if each.kind == "correction":
            assert f"\ndef {each.test}(" in tests, each.name


def test_a_name_that_a_patch_does_not_add_is_never_made():
    with pytest.raises(patches.PatchError, match=r"inert_padding needs megatron\.core\.renamed"):
        inert_padding.apply((megatron.core, {"renamed": None}))


def test_a_kind_of_patch_can_be_turned_off():
    corrections = [each for each in report.all_patches() if each.kind == "correction"]
    with patches.turned_off("correction"):
        assert not any(each().changes for each in corrections)
        assert inert_padding().changes
    assert all(each().changes for each in corrections if each.applies)
    with pytest.raises(ConfigError, match="'corections' is no patch"):
        patches.turned_off("corections")


def test_the_cause_of_a_failed_import_is_shown(tmp_path, monkeypatch):
    (tmp_path / "installed.py").write_text("import its_dependency")
    (tmp_path / "outdated.py").write_text("import sys; sys.dropped_name")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ModuleNotFoundError, match="its_dependency"):
        extra("installed")
    with pytest.raises(MissingExtraError, match="absent is not installed"):
        extra("absent")
    with pytest.raises(ImportError, match="dropped_name"):
        pgkit.errors.import_late("outdated", "Anything")


@pytest.mark.newest
@pytest.mark.slow
def test_dropped_names_fail_only_the_features_that_need_them(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    command = [sys.executable, "-c", WITHOUT_NAMES, tmp_path]
    subprocess.run(command, check=True, timeout=200, cwd=ROOT)
