"""Let Hydra find `model_engine=pgkit` and `engine=pgkit`, with no search path.

Each config extends verl's own for Megatron, so that a script's other overrides keep their names.
"""

from typing import Any

from hydra.core.config_store import ConfigStore

_OF_THE_JOB = (
    "actor_rollout_ref.actor.calculate_sum_pi_squared",
    "actor_rollout_ref.actor.checkpoint.async_save",
    "actor_rollout_ref.actor.freeze_vision_tower",
    "actor_rollout_ref.rollout.checkpoint_engine.backend",
    "actor_rollout_ref.rollout.load_format",
    "algorithm.adv_estimator",
    "critic.enable",
    "data.custom_cls.path",
    "data.image_key",
    "data.pad_mode",
    "data.train_files",
    "data.video_key",
    "distillation.distillation_loss.loss_mode",
    "distillation.enabled",
    "trainer.default_hdfs_dir",
    "trainer.default_local_dir",
)
_ENGINE = {
    "_target_": "pgkit.integrations.verl.EngineConfig",
    "grad_offload": False,
    "job": {path.replace(".", "/"): f"${{oc.select:{path},null}}" for path in _OF_THE_JOB},
}
# With verl's default, "blockwise", Muon's update depends on the TP size.
_OPTIM = {"muon_tp_mode": "duplicated"}


def job_settings(engine: Any) -> dict[str, Any]:
    """By their names on verl's command line. One that this trainer lacks is `None`."""
    return {path: engine.job.get(path.replace(".", "/")) for path in _OF_THE_JOB}


def add_configs() -> None:
    def extend(group: str, name: str, **node: object) -> None:
        defaults = [name.replace("pgkit", "megatron"), "_self_"]
        ConfigStore.instance().store(name, {"defaults": defaults, **node}, group, provider="pgkit")

    extend("engine", "pgkit", **_ENGINE)
    extend("optim", "pgkit", **_OPTIM)
    extend("model_engine", "pgkit", model_engine="pgkit")
    extend("actor", "pgkit_actor", megatron=_ENGINE, optim=_OPTIM)
    extend("critic", "pgkit_critic", megatron=_ENGINE, optim=_OPTIM)
    dtype = "${oc.select:actor_rollout_ref.actor.megatron.dtype,bfloat16}"
    extend("ref", "pgkit_ref", megatron=_ENGINE | {"dtype": dtype})
