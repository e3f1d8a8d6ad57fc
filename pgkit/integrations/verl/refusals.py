"""What the engine refuses when it is made, before it loads anything."""

from typing import Any, NoReturn

from pgkit.errors import ConfigError
from pgkit.integrations.refused_verl import REFUSED
from pgkit.integrations.verl import lora
from pgkit.integrations.verl.hydra import job_settings
from pgkit.integrations.verl.settings import read
from pgkit.refusals import SettingsView, refuse

_CONTENTS = {"model", "optimizer", "extra", "hf_model"}


def refuse_unhonoured(**configs: Any) -> None:
    """`configs` are verl's `model`, `engine`, `optim` and `checkpoint`."""
    model, engine = configs["model"], configs["engine"]
    job = job_settings(engine)
    values = {name: read(configs, name) for row in REFUSED for name in row.names.split()}
    refuse(REFUSED, SettingsView(values | job))
    refuse_hdfs("trainer.default_hdfs_dir", job["trainer.default_hdfs_dir"])
    lora.refuse_unhonoured_lora(model, engine.dtype)
    _refuse_hand_over(model, job["actor_rollout_ref.rollout.checkpoint_engine.backend"])
    if job["distillation.enabled"]:
        _refuse_top_k(job["distillation.distillation_loss.loss_mode"])
    _refuse_model_overrides(engine.override_mcore_model_config)
    from_shards = engine.use_dist_checkpointing and engine.dist_checkpointing_path
    if from_shards and (lora.adapts(model) or model.model_type == "value_model"):
        raise ConfigError(
            "pgkit's engine cannot honour use_dist_checkpointing for a critic or with LoRA. Leave "
            "it out: each rank reads only its own slices of model.path."
        )
    for name in ("save_contents", "load_contents"):
        listed = set(read(configs["checkpoint"], name) or ())
        if listed - _CONTENTS or ("optimizer" in listed and not listed & {"model", "hf_model"}):
            raise ConfigError(
                f"checkpoint.{name}={sorted(listed)} cannot be used. Choose from "
                f"{sorted(_CONTENTS)}, and give 'model' with 'optimizer'."
            )


def refuse_hdfs(name: str, path: str | None) -> None:
    if path:
        raise ConfigError(
            f"pgkit's engine cannot honour {name}={path!r}. Use a shared file system."
        )


def refuse_delta_sharded() -> NoReturn:
    raise ConfigError(
        "pgkit's engine cannot honour rollout.checkpoint_engine.backend='delta_sharded'. Give "
        "another backend."
    )


def _refuse_hand_over(model: Any, backend: str | None) -> None:
    if backend == "delta_sharded":
        refuse_delta_sharded()
    apart = lora.adapts(model) and not read(model, "lora.merge")
    if apart and backend not in (None, "naive") and model.model_type != "value_model":
        raise ConfigError(
            f"With rollout.checkpoint_engine.backend={backend!r}, verl asks only for the base "
            "model, so the rollout would never get the adapter. Set model.lora.merge=True."
        )


def _refuse_top_k(mode: str) -> None:
    from verl.trainer.distillation.losses import get_distillation_loss_settings

    if get_distillation_loss_settings(mode).use_topk:
        raise ConfigError(
            f"pgkit's engine cannot honour distillation_loss.loss_mode={mode!r}, which needs the "
            "student's logits. Give an estimator, such as 'k3'."
        )


def _refuse_model_overrides(overrides: Any) -> None:
    names = [name for name in overrides if name != "moe_config"]
    names += [f"moe_config.{name}" for name in overrides.get("moe_config") or ()]
    for name in (name for name in names if name != "moe_config.freeze_moe_router"):
        raise ConfigError(
            f"pgkit's engine cannot honour override_mcore_model_config.{name}. Leave it out: only "
            "moe_config.freeze_moe_router is read there."
        )
