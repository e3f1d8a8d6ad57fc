"""Write verl's checkpoint folders, and remove the old ones."""

import contextlib
import math
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

import torch.distributed as dist

from pgkit import checkpoint, hf
from pgkit.arguments import as_count, as_flag
from pgkit.collections.collective import Collective
from pgkit.hf.lora import changed_base
from pgkit.integrations.verl.building import language_of
from pgkit.integrations.verl.folder import Folder
from pgkit.integrations.verl.hydra import job_settings
from pgkit.integrations.verl.tracker import Tracker
from pgkit.models.lora import lora_of
from pgkit.tensors.view import ModelView

if TYPE_CHECKING:
    from pgkit.integrations.verl.engine import Engine

_IN_MANIFEST = {"optimizer": "optimizer", "extra": "rng_state"}
_FINISH = "finish verl's checkpoint"


class Saver:
    """One engine's saves. All members make each call."""

    def __init__(self, engine: "Engine") -> None:
        self._engine, self._role = engine, "critic" if engine.is_critic else "actor"
        self._saved: list[Folder] = []  # on the first rank
        self._keep = 0
        self._background = ThreadPoolExecutor(1, "pgkit-verl-checkpoint")
        self._unfinished: Future[None] | None = None

    def untrack_unfinished(self) -> None:
        """Call it before the trainer looks for a step to resume from."""
        directory = job_settings(self._engine.engine_config)["trainer.default_local_dir"]
        with Collective.of(self._engine.groups).checking("find verl's last whole checkpoint"):
            if directory and dist.get_rank() == 0:
                Tracker(Path(directory), self._role).untrack_unfinished()

    def tidy(self) -> None:
        """Remove a checkpoint that the latest save had to spare. It does not communicate."""
        if self._unfinished is None or self._unfinished.done():
            with contextlib.suppress(OSError):  # the next save tries again, and raises on all
                self._remove_old()

    def wait(self) -> None:
        """For the latest save. If it has failed on any member, this raises on all."""
        unfinished, self._unfinished = self._unfinished, None
        if unfinished:
            with Collective.of(self._engine.groups).checking(_FINISH):
                unfinished.result()

    def save(self, folder: Folder, step: int, keep: int | None) -> None:
        """The checkpoint to resume from is begun first, so that no later failure loses it."""
        self.wait()
        engine, first = self._engine, dist.get_rank() == 0
        config, collective = engine.checkpoint_config, Collective.of(engine.groups)
        contents, adapts = set(config.save_contents), bool(lora_of(engine.module))
        # No trainer waits for its last save before it ends the workers.
        is_last = self._is_last(step)
        later = as_flag("checkpoint.async_save", config.async_save) and not is_last
        self._keep = max(as_count("max_ckpt_to_keep", keep or 0, -math.inf), 0)
        place, roles = Tracker.above(folder.root, self._role), self._roles_to_come()
        # With the actor's `async_save`, the PPO trainer leaves its tracker file to the engines.
        job = job_settings(engine.engine_config)
        is_left = bool(job["actor_rollout_ref.actor.checkpoint.async_save"])
        # After the last step, there is no later call in which to remove the tracked checkpoint.
        tracks = is_left or (is_last and roles == [self._role])
        with collective.checking("begin verl's checkpoint"):
            if first and place and (later or is_left):
                place[0].begin(place[1], roles if is_left else [self._role])
        handle, places = None, dict[str, Path]()
        if contents & {"model", "optimizer"}:
            handle = checkpoint.save_checkpoint(
                *(folder.resumable, step, engine.model, *engine.training_state(contents)),
                adapter_only=bool(config.save_lora_only and adapts),
                async_save=later,
            )
            names = [_IN_MANIFEST[name] for name in sorted(contents & _IN_MANIFEST.keys())]
            places |= dict.fromkeys(["model", *names], handle.path)
        if contents & {"model", "hf_model"}:
            self._export(folder, adapts=adapts)
            places |= dict.fromkeys(("model", "hf_config"), folder.pretrained)

        def finish() -> None:
            saved = handle.wait() if handle else None
            if first and places:
                self._complete(folder, step, saved, places)
                self._saved = [*(old for old in self._saved if old != folder), folder]
            if first and place:
                place[0].end(place[1], tracks=tracks)
            self._remove_old()

        if later:
            self._unfinished = self._background.submit(finish)
        else:
            with collective.checking(_FINISH):
                finish()

    def _is_last(self, step: int) -> bool:
        total = self._engine.optimizer_config.total_training_steps or 0
        return bool(0 < total <= max(step, self._engine.lr_scheduler.num_steps))

    def _export(self, folder: Folder, *, adapts: bool) -> None:
        engine = self._engine
        with engine.eval_mode():
            whole = not adapts or self._has_another_base()
            target = folder.pretrained if whole else folder.adapter
            hf.save_pretrained(engine.model, target, progress=False, merge_lora=whole)
        with Collective.of(engine.groups).checking("describe verl's model"):
            if dist.get_rank() == 0 and (processor := engine.model_config.get_processor()):
                processor.save_pretrained(folder.pretrained)
            if dist.get_rank() == 0 and not whole:  # or else the export has written its own
                engine.model_config.hf_config.save_pretrained(folder.pretrained)

    def _has_another_base(self) -> bool:
        """Whether a checkpoint has replaced the weights of `model.path`, which an adapter names."""
        view = ModelView.of(language_of(self._engine.model), self._engine.groups)
        collective = Collective.of(self._engine.groups)
        (counts,) = collective.maxima("compare the base", lambda: [len(changed_base(view))])
        return any(counts)

    def _complete(
        self, folder: Folder, step: int, saved: Path | None, places: dict[str, Path]
    ) -> None:
        engine = self._engine
        contents = sorted(engine.checkpoint_config.save_contents)
        if saved and "model" in contents and engine.engine_config.use_dist_checkpointing:
            folder.link(folder.shards, saved)
        if saved and "optimizer" in contents:
            folder.link(folder.optimizer, saved)
        about = {"role": self._role, "global_step": step, "save_contents": contents}
        folder.write_manifest(about, places)

    def _roles_to_come(self) -> list[str]:
        """Those that have yet to save a step when this one begins. The actor is first."""
        if self._engine.is_critic:
            return ["critic"]
        job = job_settings(self._engine.engine_config)
        enabled = job["critic.enable"]
        has_critic = job["algorithm.adv_estimator"] == "gae" if enabled is None else enabled
        return ["actor", "critic"] if has_critic else ["actor"]

    def _remove_old(self) -> None:
        """Until the tracker file has moved on, a resume needs the one that it names."""
        for old in self._saved[: -self._keep] if self._keep else []:
            place = Tracker.above(old.root, self._role)
            if not (place and place[0].whole_step() == place[1]):
                old.remove()
                self._saved.remove(old)
