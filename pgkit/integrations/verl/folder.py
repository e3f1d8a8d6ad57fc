"""One of verl's checkpoint folders, laid out as its Megatron engine lays it out."""

import contextlib
import json
import os
import shutil
from pathlib import Path

import attrs

from pgkit.arguments import Json

# What verl's SFT trainer puts beside the engine's files.
_OF_THE_TRAINER = ("data_[0-9]*.pt", "lora_train_meta.json")


def _resolved(path: str) -> Path:
    return Path(path).resolve()


@attrs.frozen
class Folder:
    root: Path = attrs.field(converter=_resolved)

    @property
    def resumable(self) -> Path:
        """pgkit's own checkpoint, which has the weights, the optimizer and the rest together."""
        return self.root / "pgkit"

    @property
    def pretrained(self) -> Path:
        return self.root / "model" / "huggingface"

    @property
    def adapter(self) -> Path:
        return self.pretrained / "adapter"

    @property
    def shards(self) -> Path:
        return self.root / "model" / "dist_ckpt"

    @property
    def optimizer(self) -> Path:
        return self.root / "optimizer" / "dist_ckpt"

    @property
    def manifest(self) -> Path:
        """verl writes it last, so that it marks a complete checkpoint."""
        return self.root / "ckpt_contents.json"

    def link(self, part: Path, saved: Path) -> None:
        """`saved` is one of Megatron's distributed checkpoints, so it serves as verl's `part`."""
        part.parent.mkdir(exist_ok=True)
        if part.is_symlink() or not part.exists():  # what verl's engine wrote stays
            part.unlink(missing_ok=True)
            part.symlink_to(os.path.relpath(saved, part.parent))

    def write_manifest(self, about: Json, places: dict[str, Path]) -> None:
        contents = {
            name: {
                "path": str(path.relative_to(self.root)),
                "format": "huggingface" if path == self.pretrained else "megatron_dist_checkpoint",
            }
            for name, path in places.items()
        }
        described = {"schema_version": 2, "framework": "pgkit", **about, "contents": contents}
        self.manifest.write_text(json.dumps(described, indent=2))

    def remove(self) -> None:
        """Files that neither pgkit nor verl wrote stay, and so then does the folder."""
        of_trainer = (path for pattern in _OF_THE_TRAINER for path in self.root.glob(pattern))
        for path in (self.manifest, *of_trainer):
            path.unlink(missing_ok=True)
        for link in filter(Path.is_symlink, (self.shards, self.optimizer)):
            link.unlink()
        for tree in filter(Path.exists, (self.resumable, self.pretrained)):
            shutil.rmtree(tree)
        for emptied in (self.pretrained.parent, self.optimizer.parent, self.root):
            with contextlib.suppress(OSError):
                emptied.rmdir()
