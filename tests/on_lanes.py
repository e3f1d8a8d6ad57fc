"""Where `pytest --lane NAME` runs the slowest tests, so that CI takes under 45 minutes.

A test that is not listed runs on every lane that its marks select. So does every test without
`--lane`, as in `make test-all`.
"""

LANES = ("default", "newest", "verl", "minors")

# The start of a test's id under tests/, by the lanes that run it.
_ONLY_ON = {
    "default": (
        "checkpoint/test_additions.py::test_tensors_directly_on_an_mlp",
        "checkpoint/test_layouts.py::test_resuming_with_ep_2",
        "collections/test_create.py::test_creating_and_closing_200_times",
        "collections/test_set_ups.py::test_every_store",
        "upstream/test_quiet.py::test_a_plain_training_script",
        "hf/test_families.py::test_logits_and_round_trip_under_hard_layouts[qwen3_moe",
        "programs/test_replace_mpu.py::test_pytests_flag",
        "programs/test_run.py::test_an_unchanged_program",
        "training/test_halves.py::test_the_halves_make_a_step",
        "training/test_instances.py::test_a_checkpoint_moves",
        "training/test_optimizer_fields.py::test_settings_of_communication",
        "training/test_parity.py::test_fp16",
        "training/test_parity.py::test_interleaved_pipelines",
        "training/test_parity.py::test_two_collections",
        "witness/test_changes_nothing.py",
    ),
    "newest": (
        "checkpoint/test_contents.py::test_frozen_parameters",
        "engine/test_installed.py::test_a_cpu_collection_trains",
        "hf/test_newer_families.py::test_hard_layouts[deepseek_v3",
        "hf/test_newer_families.py::test_hard_layouts[gemma3_text",
        "hf/test_newer_families.py::test_hard_layouts[gpt_oss",
        "hf/test_newer_families.py::test_hard_layouts[olmoe",
        "hf/test_newer_families.py::test_hard_layouts[phi3",
        "hf/test_rl_options.py::test_chosen_layouts",
        "training/test_instances.py::test_training_gives",
        "training/test_model_fields.py::test_every_layout",
        "training/test_model_fields.py::test_no_setting_is_ignored",
        "training/test_model_refusals.py::test_what_some_versions",
    ),
    "default newest": (
        "collections/test_borrow.py::test_groups_and_globals",
        "hf/test_newer_families.py::test_hard_layouts[qwen3_next",
    ),
    "default newest minors": ("collections/", "recovery/", "testing/"),
    # Most of these spend their time starting interpreters or waiting for a timeout.
    "": (
        "cli/test_demo.py::test_the_demo_runs_under_torchrun",
        "cli/test_doctor.py::test_a_rank_that_freezes",
        "cli/test_doctor_hosts.py::test_under_torchrun",
        "upstream/test_quiet.py::test_importing_leaves_no_filter",
        "engine/test_installed.py::test_so_it_does_beside_apex",
        "hf/test_families.py::test_logits_and_round_trip_under_drawn_layouts[mi",
        "hf/test_families.py::test_logits_and_round_trip_under_drawn_layouts[qwen3]",
        "hf/test_hub.py::test_example_learns",
        "hf/test_lora.py::test_it_equals_peft[gemma3_text",
        "hf/test_lora.py::test_it_equals_peft[qwen3_next",
        "programs/test_run.py::test_ctrl_c",
        "programs/test_run.py::test_it_is_one_rank_under_srun",
        "recovery/test_faults.py::test_a_drawn_fault",
        "recovery/test_faults.py::test_a_frozen_rank_that_wakes",
        "recovery/test_faults.py::test_the_same_loop_resumes_under_torchrun",
        "reshard/test_estimate.py::test_the_plan_is_that_of_real_models[",
        "test_benchmarks.py::test_a_benchmark_runs",
        "testing/test_gpus.py::test_the_option_moves_ranks",
        "testing/test_run_ranks.py::test_a_failure_is_told",
        "testing/test_run_ranks.py::test_ranks_end_when_their_caller_is_killed",
        "training/test_parity.py::test_drawn_mixes[dense]",
        "training/test_parity.py::test_each_kind_of_parallelism[Layout(world_size=4, tp=4, ep=4",
    ),
}


def runs_on_lane(item, lane):
    name = item.nodeid.removeprefix("tests/")
    listed = (lanes for lanes, starts in _ONLY_ON.items() if name.startswith(starts))
    return all(lane in lanes.split() for lanes in listed)
