"""verl's own trainer and worker, configured by Hydra overrides alone."""

import functools
import json
import os
import pickle
from multiprocessing import forkserver
from pathlib import Path

import torch
import verl
from hydra import compose, initialize_config_dir
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import open_dict
from verl.trainer import sft_trainer
from verl.utils import tensordict_utils
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.engine_workers import TrainingWorker, TrainingWorkerConfig
from verl.workers.utils import losses

from tests.hf import tiny

SIZES = {"tp": "tensor_model", "pp": "pipeline_model", "cp": "context", "ep": "expert_model"}
SIZES["vpp"] = "virtual_pipeline_model"


@functools.cache
def start_forkserver():
    config = omega_conf_to_dataclass(composed("sft_trainer_engine", ["engine=pgkit"]).engine)
    os.environ["PICKLED_ENGINE_CONFIG"] = pickle.dumps(config).hex()
    forkserver.set_forkserver_preload(["tests.integrations.verl_preload"])
    forkserver.ensure_running()


def composed(name, overrides):
    with initialize_config_dir(
        str(Path(verl.__file__).parent / "trainer/config"), version_base=None
    ):
        return compose(name, overrides)


def sizes(prefix, **layout):
    return [f"{prefix}.{SIZES[axis]}_parallel_size={size}" for axis, size in layout.items()]


def run_sft(folder, name, overrides):
    """As `python -m verl.trainer.sft_trainer` does once Hydra has read the command line."""
    os.environ["VERL_FILE_LOGGER_PATH"] = str(folder / f"{name}.jsonl")
    common = ["engine=pgkit", "optim=pgkit", "engine.dtype=float32", f"model.path={folder}/model"]
    common += [f"data.train_files={folder}/data.parquet", "data.train_batch_size=8"]
    common += ["data.num_workers=0", "data.max_token_len_per_gpu=60", "trainer.logger=[file]"]
    common += ["trainer.device=cpu", f"trainer.default_local_dir={folder}/{name}"]
    config = composed("sft_trainer_engine", common + overrides)
    sft_trainer.auto_set_device(config)
    sft_trainer.run_sft(config)


def logged(folder, name):
    lines = map(json.loads, (folder / f"{name}.jsonl").read_text().splitlines())
    return {n["step"]: (n["data"]["train/loss"], n["data"]["train/grad_norm"]) for n in lines}


@functools.cache
def _ppo_defaults():
    return pickle.dumps(composed("ppo_trainer", ["model_engine=pgkit"]))


def ppo_config(folder, overrides, **layout):
    """Composing takes most of a second, so only Hydra's last stage is repeated."""
    actor, path = "actor_rollout_ref.actor", folder / "model"
    common = [
        f"actor_rollout_ref.model.path={path}",
        f"critic.model.path={path}",
    ]
    common += [
        f"{actor}.use_kl_loss=true",
        f"{actor}.kl_loss_coef=0.1",
        f"{actor}.entropy_coeff=0.1",
    ]
    for role in (actor, "critic"):
        common += [
            f"{role}.use_dynamic_bsz=true",
            f"{role}.megatron.dtype=float32",
            f"{role}.optim.lr=1e-2",
        ]
        common += [f"+{role}.optim.override_optimizer_config.adam_eps=1e-4"]
        common += sizes(f"{role}.megatron", **layout)
    parsed = OverridesParser.create().parse_overrides(common + overrides)
    ConfigLoaderImpl._apply_overrides_to_config(parsed, config := pickle.loads(_ppo_defaults()))
    return config


def worker_of(config, role):
    """As verl's PPO trainer makes its three workers."""
    roles = config.actor_rollout_ref
    if role == "critic":
        own = omega_conf_to_dataclass(config.critic)
        kind, model, loss = "value_model", own.model, losses.value_loss
    else:
        with open_dict(given := roles[role]):
            given.ppo_mini_batch_size, given.use_dynamic_bsz = roles.actor.ppo_mini_batch_size, True
            for name in [name for name in given if name.startswith("log_prob_")]:
                del given[name]
        own = omega_conf_to_dataclass(given)
        kind, model, loss = "language_model", omega_conf_to_dataclass(roles.model), losses.ppo_loss
    parts = {
        "engine_config": own.engine,
        "optimizer_config": own.optim,
        "checkpoint_config": own.checkpoint,
    }
    worker = TrainingWorker(TrainingWorkerConfig(model_type=kind, model_config=model, **parts))
    worker.reset()
    worker.set_loss_fn(functools.partial(loss, config=own))
    return worker


def rollouts():
    """Eight prompts with their responses, each of its own length."""
    draw, lengths = torch.Generator().manual_seed(0), [(3 + n % 3, 2 + 5 * n % 7) for n in range(8)]
    ids = [torch.randint(tiny.VOCAB, (sum(pair),), generator=draw) for pair in lengths]
    responses = [each[prompt:] for each, (prompt, _) in zip(ids, lengths, strict=True)]
    masks = [torch.ones_like(each) for each in responses]
    return {
        "input_ids": ids,
        "position_ids": [torch.arange(len(each)) for each in ids],
        "prompts": [each[:prompt] for each, (prompt, _) in zip(ids, lengths, strict=True)],
        "responses": responses,
        "response_mask": masks,
        "loss_mask": masks,
        "advantages": [torch.randn(len(each), generator=draw) for each in responses],
        "returns": [torch.randn(len(each), generator=draw) for each in responses],
    }


def rollouts_of_one_prompt():
    """On the first of two replicas. There they fit one microbatch, and the others need two."""
    columns = rollouts()
    for prompt in columns["prompts"][::2]:  # each is a view of its input_ids
        prompt.copy_(torch.arange(len(prompt)))
    return columns


def batch_for(worker, columns, *, whole=False, **settings):
    engine = worker.engine
    own = (
        slice(None)
        if whole
        else slice(engine.get_data_parallel_rank(), None, engine.get_data_parallel_size())
    )
    jagged = {
        k: torch.nested.as_nested_tensor(v[own], layout=torch.jagged) for k, v in columns.items()
    }
    usual = {"temperature": 0.7, "use_dynamic_bsz": True, "max_token_len_per_gpu": 24}
    return tensordict_utils.get_tensordict(jagged, usual | {"global_batch_size": 8} | settings)


def infer(worker, columns, **settings):
    """Each sample's outputs, on every rank."""
    output = worker.infer_batch(
        batch_for(worker, columns, whole=True, compute_loss=False, **settings)
    )
    own = output is not None and {
        k: [each.clone() for each in v.unbind()] for k, v in output.items() if k != "metrics"
    }
    torch.distributed.all_gather_object(found := [None] * torch.distributed.get_world_size(), own)
    return next(filter(None, found))


def of_responses(values, columns):
    return [v[-len(r) - 1 : -1] for v, r in zip(values, columns["responses"], strict=True)]


def update(worker, columns, **settings):
    """Two steps on one batch. Their losses and gradient norms, on ranks that report them."""
    data = batch_for(worker, columns, num_mini_batch=1, epochs=2, **settings)
    if (output := worker.train_mini_batch(data)) is None:
        return None
    metrics = tensordict_utils.get(output, "metrics")
    return metrics["loss"], metrics["grad_norm"]
