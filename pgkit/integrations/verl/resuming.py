"""Read a checkpoint folder of verl's, which pgkit's engine or verl's Megatron engine wrote."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from pgkit import checkpoint
from pgkit.checkpoint.storage.directory import locate
from pgkit.checkpoint.storage.keys import PARTS_ITEM
from pgkit.checkpoint.storage.reader import CheckingReader
from pgkit.collections.collective import Collective
from pgkit.errors import ConfigError
from pgkit.integrations.verl.folder import Folder
from pgkit.models.lora import lora_of
from pgkit.models.parts import LANGUAGE
from pgkit.reshard import Resharder
from pgkit.training import MultimodalModel

if TYPE_CHECKING:
    from pgkit.integrations.verl.engine import Engine


def resume(engine: "Engine", folder: Folder, contents: set[str]) -> None:
    start_anew = f"start a new run with model.path={folder.pretrained}"
    if not contents & {"model", "optimizer"}:
        raise ConfigError(
            f"checkpoint.load_contents={sorted(contents)} has no 'model', which a resume "
            f"needs. Add it, or {start_anew}."
        )
    source = folder.resumable
    if is_megatrons := _is_megatrons(engine, folder, contents, start_anew):
        # That engine keeps the schedule with the optimizer.
        source = folder.root
        contents = {"optimizer", "extra"} if "optimizer" in contents else set()
        has_tower = isinstance(engine.model, MultimodalModel)
        if folder.pretrained.exists() and (has_tower or not folder.shards.exists()):
            _load_pretrained(engine, folder.pretrained)
            if not contents:
                return
    model, state = engine.model, engine.training_state(contents)
    if isinstance(model, MultimodalModel) and not is_megatrons and _is_text_alone(engine, source):
        model, state = model.language, (state[0] and state[0].by_part[LANGUAGE], state[1])
    optim = engine.optimizer_config
    keeps_saved = optim is not None and optim.get("use_checkpoint_opt_param_scheduler")
    checkpoint.load_checkpoint(
        source,
        model,
        *state,
        weights_only=not {"optimizer", "extra"} & contents,
        hyperparameters="saved" if keeps_saved else "own",
    )


def start_from(engine: "Engine", directory: Path) -> None:
    """For `dist_checkpointing_path`."""
    model = engine.model
    if isinstance(model, MultimodalModel) and _is_text_alone(engine, directory):
        model = model.language
    checkpoint.load_checkpoint(directory, model, weights_only=True)


def _is_megatrons(engine: "Engine", folder: Folder, contents: set[str], start_anew: str) -> bool:
    """Whether pgkit's engine did not write it. It refuses one that cannot be resumed."""
    with Collective.of(engine.groups).checking("find verl's checkpoint"):
        if folder.resumable.exists() or not folder.root.exists():
            return False
        if lora_of(engine.module):
            raise ConfigError(
                f"{folder.root} has no {folder.resumable.name}/, and pgkit's adapters cannot "
                "resume from Megatron-Bridge's. Resume with the engine that wrote it."
            )
        # Megatron-Bridge has vision towers of its own, with other weights than transformers'.
        unreadable = not folder.optimizer.exists() or isinstance(engine.model, MultimodalModel)
        if "optimizer" in contents and unreadable and folder.pretrained.exists():
            raise ConfigError(
                f"{folder.root} has no optimizer that pgkit can read, as when another engine "
                f"wrote it. Leave 'optimizer' out of checkpoint.load_contents, or {start_anew}."
            )
    return True


def _load_pretrained(engine: "Engine", path: Path) -> None:
    saved: Any = engine.builder.load(path, progress=False)
    with engine.eval_mode(), Resharder(saved, engine.model) as moving:
        moving.run()


def _is_text_alone(engine: "Engine", directory: Path) -> bool:
    """Whether it was saved without the tower, which is then still that of `model.path`."""
    with Collective.of(engine.groups).checking("read verl's checkpoint"):
        return PARTS_ITEM not in CheckingReader(locate(directory, None), []).items
