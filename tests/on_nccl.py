"""Which tests `make test-gpu` and `make test-simulated-gpu` run, with `--rank-backend nccl`.

Ranks that see a GPU start slowly, so besides the tests marked `cuda` or `simulated_gpu`, they run
only those below, which were written for gloo. These kinds are left out:

- The device cannot matter to refusals, to the format and safety of files, or to planning.
- The slow tests repeat quick ones on more layouts.
- `pgkit run`, the commands, verl, the docs' examples and the hand-over choose their own backend.
- The patches' tests provoke Megatron's faults, which NCCL answers with a hang.
- Most tests of a lost rank count on gloo, which sees at once that a peer has gone.
"""

# For each file under tests/, how its chosen tests' names begin, after `test_`.
ON_NCCL = {
    "checkpoint/test_background.py": ["training_goes_on", "saves_in_a_row"],
    "checkpoint/test_contents.py": [
        "masters_follow",
        "frozen_parameters",
        "an_offloaded_model",
        "a_run_changes_precision",
        "going_back",
    ],
    "checkpoint/test_groups.py": ["a_model_built_on_mpu"],
    "checkpoint/test_layouts.py": ["resuming_with_ep_2", "a_vocabulary_padded"],
    "checkpoint/test_partial.py": ["a_new_weight"],
    "checkpoint/test_resuming.py": ["a_background_save"],
    "collections/test_borrow.py": ["from_mpu_borrows", "device_mesh"],
    "collections/test_collective.py": ["calls_out_of_step"],
    "collections/test_create.py": ["real_collectives", "only_members_call", "plain_new_group"],
    "collections/test_options.py": ["each_feature"],
    "hf/test_files.py": ["dtype_is_that_asked_for", "a_layer_added"],
    "hf/test_heads.py": ["a_reward_model"],
    "hf/test_lazy.py": ["late_weights"],
    "hf/test_lora.py": ["it_equals_peft", "dropout_acts", "autocast_rounds"],
    "hf/test_newer_families.py": ["gpt_oss_clamps", "replay_overrules", "latent_values"],
    "hf/test_published_files.py": ["block_scaled_fp8", "mxfp4"],
    "hf/test_training.py": ["a_step_equals", "export_is_of_the_latest", "yarn_and_windows"],
    "recovery/test_errors.py": ["a_bug_is_raised_on_every_rank"],
    "recovery/test_faults.py": ["the_distributed_optimizer_goes_back"],
    "reshard/test_exchange.py": ["odd_tensors", "a_distributed_optimizers_state"],
    "reshard/test_optimizers.py": ["offloaded_sides"],
    "reshard/test_resharder.py": ["placements", "a_cast", "the_latest_step", "either_side"],
    "rng/test_rng.py": ["real_draws", "collections_keep", "stock_layers", "recompute_replays"],
    "sharing/test_hooks.py": ["a_head_and_a_pre_decoder_hook"],
    "sharing/test_step.py": ["each_token_enters_once", "the_witness", "copies_have_one_dropout"],
    "tensors/test_optimizer.py": ["a_fresh_optimizer"],
    "test_model_record.py": ["a_copy_of_an_offloaded_model"],
    "training/test_build.py": ["without_a_seed", "a_seed_fixes"],
    "training/test_critic.py": ["a_critic_gives"],
    "training/test_failures.py": ["the_others_quote", "an_error_that_all_meet"],
    "training/test_freezing_and_faults.py": ["a_nan_on_uncounted", "training_goes_on"],
    "training/test_halves.py": ["the_halves_make_a_step", "a_loss_for_each_pair"],
    "training/test_host_optimizer.py": ["it_equals_one_rank", "weights_that_are_set"],
    "training/test_offload.py": ["everything_moves", "views_that_were_taken"],
    "training/test_optimizer.py": ["one_overflow", "a_nan_on_one_rank", "zeros_are_counted"],
    "training/test_packing.py": ["packed_samples"],
    "training/test_parity.py": [
        "each_kind_of_parallelism[Layout(world_size=2, pp=2, vpp=2)-dense-overlap_p2p_comm",
        "each_kind_of_parallelism[Layout(world_size=4, pp=4)",
        "each_kind_of_parallelism[Layout(world_size=4, tp=2, cp=2, ep=2)",
        "each_kind_of_parallelism[Layout(world_size=4, tp=2, ep=2)",
        "log_probabilities",
    ],
    "training/test_parts.py": ["it_equals_plain_torch[overlapping", "offloaded", "what_goes_wrong"],
    "training/test_precision_aware.py": ["an_offloaded"],
    "training/test_prediction.py": ["it_keeps_its_weight"],
    "training/test_router_statistics.py": ["only_the_tokens", "seq_aux_loss"],
    "training/test_set_weights.py": ["weights_set_after"],
    "training/test_skipped_steps.py": ["a_step_that_is_not_taken", "masked_tokens"],
    "training/test_speed_paths.py": ["copies_by_bucket", "a_rank_whose_experts"],
    "training/test_step.py": ["a_users_loss", "bad_input_on_one_rank", "fp16_skips", "unbatched"],
    "training/test_two_collections.py": ["a_teacher_runs"],
    "witness/test_audit.py": ["dropped_foreign", "each_token_lines_up", "inference_offload"],
    "witness/test_saved_state.py": ["a_miss_on_one_stage"],
}


def runs_on_nccl(item, tests_folder):
    if item.get_closest_marker("cuda") or item.get_closest_marker("simulated_gpu"):
        return True
    beginnings = ON_NCCL.get(str(item.path.relative_to(tests_folder)), [])
    is_chosen = item.name.removeprefix("test_").startswith(tuple(beginnings))
    return is_chosen and not item.get_closest_marker("slow")
