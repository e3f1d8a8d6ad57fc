"""Which tests `pytest --rank-backend nccl` runs: those that start ranks, but for the ones here.

A test marked `cuda` always runs.
"""

# A folder, a file, or `file::test`, under tests/.
ONLY_ON_GLOO = {
    "programs": "they test programs for GPUs on a machine that has none",
    "rollout": "its receivers are in no world, and NCCL needs a GPU for each of them",
    "integrations": "verl chooses its own backend",
    "cli": "the commands choose their own backend",
    "testing": "the launcher itself is tested, and test_gpus.py does that on GPUs",
    "engine": "its stand-ins for Transformer Engine run on the CPU",
    "test_docs.py": "the examples are written for a laptop",
    "test_whole_scripts.py": "the script loads its model back to the CPU",
    "upstream/test_cpu.py": "it tests what only a CPU collection gets",
    "upstream/test_fixes.py": "it provokes Megatron's faults, which NCCL answers with a hang",
    "collections/test_nccl.py": "its ranks pretend to have GPUs",
    "collections/test_set_ups.py": "it names each backend itself",
    "collections/test_create.py::test_creating_and_closing_200_times_leaks_nothing": (
        "it counts threads and descriptors, some of which CUDA and NCCL keep"
    ),
    "collections/test_create.py::test_training_leaves_nothing_that_keeps_groups_alive": (
        "it counts threads and descriptors, some of which CUDA and NCCL keep"
    ),
    "recovery/test_errors.py::test_gloo_still_needs_aborting": "it tests gloo",
    "recovery/test_errors.py::test_nccl_is_told_to_spare_the_process_before_its_first_group_is_made": (  # noqa: E501
        "it needs ranks that have no GPU"
    ),
    "recovery/test_faults.py::test_the_same_loop_resumes_under_torchrun": "torchrun starts them",
}


def runs_on_nccl(item, tests_folder):
    if item.get_closest_marker("cuda") or item.get_closest_marker("simulated_gpu"):
        return True
    path = item.path.relative_to(tests_folder)
    names = {str(path), *map(str, path.parents), f"{path}::{item.originalname}"}
    starts_ranks = item.get_closest_marker("ranks") or hasattr(item.module, "run_ranks")
    return bool(starts_ranks) and names.isdisjoint(ONLY_ON_GLOO)
