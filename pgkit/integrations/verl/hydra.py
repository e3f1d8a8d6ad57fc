"""Let Hydra find `model_engine=pgkit` and `engine=pgkit`, with no search path.

Each config extends verl's own for Megatron, so that a script's other overrides keep their names.
"""

import inspect
from typing import Any

from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf

from pgkit.arguments import as_flag

SHARING = "actor_rollout_ref.actor.use_prefix_grouper"
_OF_THE_JOB = (
    SHARING,
    "actor_rollout_ref.actor.calculate_sum_pi_squared",
    "actor_rollout_ref.actor.checkpoint.async_save",
    "actor_rollout_ref.actor.freeze_vision_tower",
    "actor_rollout_ref.rollout.checkpoint_engine.backend",
    "actor_rollout_ref.rollout.load_format",
    "actor_rollout_ref.rollout.name",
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
_DECIDE_LOAD_FORMAT = ("rollout.name", "model.lora_rank", "model.lora.rank", "model.lora.merge")


def job_settings(engine: Any) -> dict[str, Any]:
    """By their names on verl's command line. One that this trainer lacks is `None`."""
    return {path: engine.job.get(path.replace(".", "/")) for path in _OF_THE_JOB}


def uses_vllm(engine: Any) -> bool:
    return bool(job_settings(engine)["actor_rollout_ref.rollout.name"] == "vllm")


def shares_prefixes(engine: Any) -> bool:
    """verl has this setting only on the actor. It holds for the reference and the critic too."""
    return as_flag(SHARING, job_settings(engine)[SHARING])


def trainer_shares_prefixes(config: Any) -> bool:
    """Whether the whole config of a job asks that of this engine."""
    engine = OmegaConf.select(config, "actor_rollout_ref.actor.megatron._target_")
    return engine == _ENGINE["_target_"] and as_flag(SHARING, OmegaConf.select(config, SHARING))


def _load_format(rollout: object, peft_rank: object, bridge_rank: object, merge: object) -> str:
    """With LoRA on, vLLM takes the experts' own weights only from files, as it starts."""
    return "auto" if rollout == "vllm" and (peft_rank or bridge_rank) and not merge else "dummy"


def add_configs() -> None:
    def extend(group: str, name: str, *others: str, **node: object) -> None:
        defaults = [name.replace("pgkit", "megatron"), *others, "_self_"]
        ConfigStore.instance().store(name, {"defaults": defaults, **node}, group, provider="pgkit")

    extend("engine", "pgkit", **_ENGINE)
    extend("optim", "pgkit", **_OPTIM)
    extend("model_engine", "pgkit", model_engine="pgkit")
    extend("actor", "pgkit_actor", megatron=_ENGINE, optim=_OPTIM)
    register: Any = OmegaConf.register_resolver
    if "replace" not in inspect.signature(register).parameters:  # before OmegaConf 2.4
        register = OmegaConf.register_new_resolver
    register("pgkit.load_format", _load_format, replace=True)
    given = ",".join(
        f"${{oc.select:actor_rollout_ref.{each},null}}" for each in _DECIDE_LOAD_FORMAT
    )
    rollout = {"load_format": f"${{pgkit.load_format:{given}}}"}
    ConfigStore.instance().store("pgkit_rollout", rollout, "critic", provider="pgkit")
    # Of the configs that `model_engine` chooses, only the critic's comes after the rollout's.
    after_verls = "pgkit_rollout@_global_.actor_rollout_ref.rollout"
    extend("critic", "pgkit_critic", after_verls, megatron=_ENGINE, optim=_OPTIM)
    dtype = "${oc.select:actor_rollout_ref.actor.megatron.dtype,bfloat16}"
    extend("ref", "pgkit_ref", megatron=_ENGINE | {"dtype": dtype})
