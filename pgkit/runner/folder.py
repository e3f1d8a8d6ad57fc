"""The folder in which one run's local ranks and their launcher leave word for each other."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

VARIABLE = "PGKIT_RUN_FOLDER"


@dataclass(frozen=True)
class RunFolder:
    """It has `pid.RANK`, `note.RANK` and `error.RANK`, and in the end perhaps `hang`."""

    path: Path

    @classmethod
    def of_this_rank(cls) -> Self | None:
        """pgkit's launcher gives one. torchrun has one too, which serves if it has all ranks."""
        if VARIABLE in os.environ:
            return cls(Path(os.environ[VARIABLE]))
        errors = os.environ.get("TORCHELASTIC_ERROR_FILE")  # .../attempt_0/RANK/error.json
        if errors and os.environ.get("LOCAL_WORLD_SIZE") == os.environ.get("WORLD_SIZE"):
            return cls(Path(errors).absolute().parent.parent / "pgkit")
        return None

    def write(self, name: str, record: Any) -> None:
        partial = self.path / f"partial-{name}"
        partial.write_text(json.dumps(record if isinstance(record, dict) else asdict(record)))
        partial.replace(self.path / name)

    def read(self, name: str) -> Any:
        try:
            return json.loads((self.path / name).read_text() or "null")
        except FileNotFoundError:
            return None

    def by_rank(self, kind: str) -> dict[int, Any]:
        found = {int(file.suffix[1:]): self.read(file.name) for file in self.path.glob(f"{kind}.*")}
        return {rank: record for rank, record in found.items() if record is not None}
