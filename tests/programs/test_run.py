import contextlib
import io
import os
import re
import runpy
import signal
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import psutil
import pytest
import torch
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer import TransformerConfig

from pgkit import Layout, ProcessGroupCollection, replace_mpu
from pgkit.checkpoint import load_checkpoint, save_checkpoint
from pgkit.cli import main
from pgkit.runner.launchers import rank_variables
from pgkit.testing import run_ranks
from pgkit.training import get_model, get_optimizer, get_scheduler, gpt_layer_spec
from pgkit.upstream.megatron.versions import MEGATRON
from tests.ports import reserved_port
from tests.warm import run_ranks_after

PROGRAM = Path(__file__).with_name("mpu_program.py")
RUN = (sys.executable, "-m", "pgkit", "run")
ON_CPUS = os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}


def start(*words, **variables):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(words, env=ON_CPUS | variables, start_new_session=True, **pipes)


def finish(process, status=0):
    try:
        out, err = process.communicate(timeout=600)
    finally:
        process.terminate()
    assert process.returncode == status, err
    return out, err


def loss_in(out):
    (loss,) = re.findall(r"^loss (\S+)$", out, re.MULTILINE)
    return float(loss)


def line_of(words):
    return next(n for n, line in enumerate(PROGRAM.read_text().splitlines(), 1) if words in line)


@pytest.mark.slow
def test_an_unchanged_program_gives_one_ranks_loss_and_its_to_do_list(tmp_path):
    out, err = finish(start(*RUN, "--nproc", "4", "--audit", PROGRAM, "2", "2", "save", tmp_path))
    alone, _ = finish(start(*RUN, PROGRAM, "1", "1", "load", tmp_path))
    assert loss_in(out) == pytest.approx(loss_in(alone), rel=1e-5)
    assert err.count("there is no GPU") == err.count("pgkit audit:") == 1
    listed = re.findall(r"^  \S*?(\w+\.py):(\d+): (\S+) -> (.*)$", err, re.MULTILINE)
    assert {file for file, *_ in listed} == {PROGRAM.name}
    forms = {(int(line), name): form for _, line, name, form in listed}
    # Only the last stage comes to this line, and rank 0 is not on it.
    getter = "get_tensor_model_parallel_rank"
    assert forms[line_of(getter), getter] == "groups.tp.rank()"
    assert forms[line_of("= GPTModel("), "GPTModel"] == "pass pg_collection=groups"
    seeding, schedule = "model_parallel_cuda_manual_seed", "get_forward_backward_func"
    assert forms[line_of(f"{seeding}("), seeding] == "groups.rng.seed(seed)"
    assert "pp_size=" in forms[line_of(f"{schedule}("), schedule]
    assert "create" in forms[line_of("initialize_model_parallel"), "initialize_model_parallel"]


@pytest.mark.slow
def test_it_is_one_rank_under_srun(tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import sys, torch, beside\n"
        "torch.distributed.init_process_group('nccl')\n"
        "torch.distributed.all_reduce(total := torch.ones(1).cuda())\n"
        "torch.distributed.destroy_process_group()\n"
        "print(__name__, sys.argv[1:], total.item())\n"
    )
    (tmp_path / "beside.py").touch()
    job = {"SLURM_JOB_ID": "7", "SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NODELIST": "localhost"}
    words = ["--nproc", "9", "--", "a b", "--help"]
    with reserved_port() as port:
        job["MASTER_PORT"] = port
        seats = [job | {"SLURM_PROCID": n, "SLURM_LOCALID": n} for n in "01"]
        ranks = [start(*RUN, "--audit", script, *words, **seat) for seat in seats]
        (out, err), (other, _) = map(finish, ranks)
    assert out == other == f"__main__ {words} 2.0\n"
    assert "pgkit audit: 0 uses of global parallel state." in err


SPAWNING = """
import multiprocessing, subprocess, sys, torch
import transformer_engine.pytorch as te

ONES = torch.ones(2, device="cuda")
assert torch.cuda.get_device_capability() >= (8, 0)

class Answer(int): ...

def width(layer):
    return Answer(len(layer(ONES)))

if __name__ == "__main__":
    from concurrent.futures import ProcessPoolExecutor

    for method in sys.argv[1:]:
        with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
            print(pool.submit(width, te.Linear(2, 3)).result())
    unrelated = "import importlib.util as u; print(u.find_spec('transformer_engine'))"
    subprocess.run([sys.executable, "-c", unrelated])
"""


@pytest.mark.slow
def test_a_process_that_the_script_starts_can_import_the_script(tmp_path):
    (script := tmp_path / "script.py").write_text(SPAWNING)
    out, err = finish(start(*RUN, script, "spawn", "forkserver", RANK="0"))
    assert sorted(out.split()) == ["3", "3", "None"]
    assert err.count("there is no GPU") == 1


def test_slurms_variables_become_torchruns():
    slurm = {
        "SLURM_JOB_ID": "12",
        "SLURM_STEP_NUM_TASKS": "20",
        "SLURM_STEP_NODELIST": "gpu[03-04,09],cpu1",
        "SLURM_STEP_TASKS_PER_NODE": "8(x2),4",
        "SLURM_PROCID": "17",
        "SLURM_LOCALID": "1",
        "SLURM_NODEID": "2",
    }
    expected = {"RANK": "17", "WORLD_SIZE": "20", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "4"}
    assert rank_variables(slurm | {"MASTER_PORT": "1"}) == expected | {"MASTER_ADDR": "gpu03"}
    assert rank_variables(slurm | {"RANK": "3"}).keys() == {
        *expected,
        "MASTER_ADDR",
        "MASTER_PORT",
    } - {"RANK"}
    assert rank_variables(slurm | {"RANK": "3", "TORCHELASTIC_RUN_ID": "a"}) == {}
    assert rank_variables({"SLURM_JOB_ID": "12", "SLURM_PROCID": "0"}) is None


@pytest.mark.slow
def test_a_failing_rank_gives_its_traceback_and_torchruns_status(tmp_path):
    (tmp_path / "failing.py").write_text("import pgkit; pgkit.Layout(tp=0)")
    _, err = finish(start(*RUN, "-m", "failing", PYTHONPATH=str(tmp_path)), status=1)
    assert re.search(r'failing.py", line 1.*LayoutError: tp=0.*exitcode *: 1', err, re.DOTALL)


@pytest.mark.slow
def test_ctrl_c_ends_every_rank(tmp_path):
    (script := tmp_path / "script.py").write_text("import time; print(flush=True); time.sleep(300)")
    process = start(*RUN, "--nproc", "2", script)
    assert process.stdout.readline() == process.stdout.readline() == "\n"
    ranks = psutil.Process(process.pid).children()
    process.send_signal(signal.SIGINT)
    finish(process, status=1)
    assert (len(ranks), psutil.wait_procs(ranks, 10)[1]) == (2, [])


def test_bad_arguments_are_named(capsys, monkeypatch):
    assert main(["run", "absent.py"]) == main(["run", "--nproc", "0", str(PROGRAM)]) == 2
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert main(["run", "--nproc", "2", str(PROGRAM)]) == 2
    errors = capsys.readouterr().err
    assert all(part in errors for part in ("'absent.py' is not a file", "--nproc=0", "started 2"))


PRETRAINING = """
    --num-layers 2 --hidden-size 32 --num-attention-heads 4 --seq-length 16
    --max-position-embeddings 16 --micro-batch-size 2 --global-batch-size 4 --train-iters 4
    --lr 1e-2 --lr-decay-style constant --hidden-dropout 0 --attention-dropout 0 --log-interval 1
    --mock-data --tokenizer-type NullTokenizer --vocab-size 127 --make-vocab-size-divisible-by 64
    --eval-iters 0 --eval-interval 9 --num-workers 0 --save-interval 2
"""
LOOP, FOR_THE_PROCESS = PROGRAM.with_name("pretraining.py"), contextlib.ExitStack()
ON_NEWEST_TORCH = torch.__version__ >= (2, 16)
needs_the_loop = pytest.mark.skipif(MEGATRON < (0, 21), reason="older wheels lack this loop")


def steps_in(out):
    """Each step's loss and gradient norm, as `megatron.training` prints them."""
    steps = re.findall(r"lm loss: (\S+).*grad norm: (\S+)", out)
    return [(float(loss), float(norm)) for loss, norm in steps]


def pretrained(nproc, *flags):
    out, err = finish(start(*RUN, "--nproc", nproc, LOOP, *PRETRAINING.split(), *flags))
    assert "Exception ignored" not in err
    return steps_in(out)


def pretrained_on_forks(nproc, *flags):
    """The loop takes far longer to import than to run, so a test uses the command only once."""
    outs = run_ranks_after(import_the_loop, run_the_loop, nproc, flags, backend=None, timeout=600)
    return steps_in("".join(outs))


def import_the_loop():
    FOR_THE_PROCESS.enter_context(replace_mpu())
    runpy.run_path(str(LOOP))
    import_module("megatron.core.tokenizers.text")


def run_the_loop(flags):
    sys.argv = [str(LOOP), *PRETRAINING.split(), *map(str, flags)]
    with contextlib.redirect_stdout(io.StringIO()) as out:
        runpy.run_path(str(LOOP), run_name="__main__")
    return out.getvalue()


def pass_through_pgkit(source, target):
    """Load the loop's second step, with a schedule in steps, and save it."""
    with ProcessGroupCollection.create(Layout()) as groups:
        config = TransformerConfig(num_layers=2, hidden_size=32, num_attention_heads=4)
        spec, tied = gpt_layer_spec(config), {"share_embeddings_and_output_weights": True}
        model = get_model(lambda **_: GPTModel(config, spec, 128, 16, **tied), groups=groups)
        optimizer = get_optimizer(model, {"lr": 1e-2, "weight_decay": 0.01})
        scheduler = get_scheduler(optimizer, {"lr_decay_steps": 4, "lr_decay_style": "cosine"})
        load_checkpoint(source, model, optimizer, scheduler, iteration=2)
        assert scheduler.num_steps == 2
        save_checkpoint(target, 2, model, optimizer, scheduler, global_batch_size=4)


@pytest.mark.slow
@pytest.mark.newest
@pytest.mark.verl_lane
@needs_the_loop
@pytest.mark.skipif(ON_NEWEST_TORCH, reason="it is slow, and the next test runs there")
def test_megatrons_training_loop_saves_at_tp_2_pp_2_and_resumes_on_one_rank(tmp_path):
    local, back = ("--transformer-impl", "local", "--lr-decay-style", "cosine"), tmp_path / "back"
    sizes = ("--tensor-model-parallel-size", "2", "--pipeline-model-parallel-size", "2")
    whole = [loss for loss, _ in pretrained_on_forks(4, *local, *sizes, "--save", tmp_path)]
    run_ranks(pass_through_pgkit, 1, tmp_path, back)
    resumed = [loss for loss, _ in pretrained("1", *local, "--load", back, "--no-load-rng")]
    assert len(whole) == 4
    assert resumed == pytest.approx(whole[2:], rel=1e-5)


@pytest.mark.slow
@pytest.mark.newest
@needs_the_loop
@pytest.mark.skipif(not ON_NEWEST_TORCH, reason="it is slow, and the last test runs there")
def test_a_gpu_users_flags_train_at_tp_2_cp_2_and_a_resumed_run_equals_an_unbroken_one(tmp_path):
    flags = """
        --bf16 --position-embedding-type rope --use-distributed-optimizer --sequence-parallel
        --tensor-model-parallel-size 2 --context-parallel-size 2
        --hidden-dropout 0.1 --attention-dropout 0.1
    """
    whole = pretrained("4", *flags.split(), "--save", tmp_path)
    assert len(whole) == 4
    resumed = pretrained_on_forks(4, *flags.split(), "--load", tmp_path, "--ckpt-step", "2")
    assert resumed == whole[2:]
