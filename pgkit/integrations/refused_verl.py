"""Settings of verl's that pgkit's engine refuses. Reading this table needs no verl."""

from pgkit.refusals import Refusal

_NO = "cannot be honoured by pgkit's engine. Leave it out"

REFUSED = (
    Refusal(
        "engine.dynamic_context_parallel engine.use_megatron_fsdp engine.full_determinism "
        "engine.dist_checkpointing_prefix engine.qat.enable "
        "engine.router_replay.record_file engine.router_replay.replay_file",
        _NO,
    ),
    Refusal("model.enable_activation_offload model.tiled_mlp.enabled", _NO),
    Refusal("optim.optimizer_impl", _NO, allowed=(None, "torch.optim")),
    Refusal("optim.num_cycles", _NO, allowed=(None, 0.5)),
    Refusal("optim.zero_indexed_step", _NO, allowed=(None, True)),
    Refusal("checkpoint.mbridge_config actor_rollout_ref.actor.calculate_sum_pi_squared", _NO),
    Refusal("data.pad_mode", _NO, allowed=(None, "no_padding")),
)
