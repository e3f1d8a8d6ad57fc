"""Let Hydra find `model_engine=pgkit` and `engine=pgkit`, with no search path.

Each config extends verl's own for Megatron, so that a script's other overrides keep their names.
"""

from hydra.core.config_store import ConfigStore

_ENGINE = {"_target_": "pgkit.integrations.verl.EngineConfig"}
# With verl's default, "blockwise", Muon's update depends on the TP size.
_OPTIM = {"muon_tp_mode": "duplicated"}


def add_configs() -> None:
    def extend(group: str, name: str, **node: object) -> None:
        defaults = [name.replace("pgkit", "megatron"), "_self_"]
        ConfigStore.instance().store(name, {"defaults": defaults, **node}, group, provider="pgkit")

    extend("engine", "pgkit", **_ENGINE)
    extend("optim", "pgkit", **_OPTIM)
    extend("model_engine", "pgkit", model_engine="pgkit")
    saving = _ENGINE | {"default_hdfs_dir": "${oc.select:trainer.default_hdfs_dir,null}"}
    backend = "${oc.select:actor_rollout_ref.rollout.checkpoint_engine.backend,naive}"
    actor = saving | {"checkpoint_engine_backend": backend}
    extend("actor", "pgkit_actor", megatron=actor, optim=_OPTIM)
    extend("critic", "pgkit_critic", megatron=saving, optim=_OPTIM)
    dtype = "${oc.select:actor_rollout_ref.actor.megatron.dtype,bfloat16}"
    extend("ref", "pgkit_ref", megatron=_ENGINE | {"dtype": dtype})
