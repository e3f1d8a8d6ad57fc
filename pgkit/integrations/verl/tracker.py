"""The file that names the step from which verl's trainers resume.

A trainer may write it while an engine is still saving. So each unfinished save leaves a mark in its
step's folder, which names the step that was whole before.
"""

import logging
from pathlib import Path
from typing import Self

import attrs

_log = logging.getLogger("pgkit.verl")
_STEP, _MARK = "global_step_", "pgkit-unfinished-"


@attrs.frozen
class Tracker:
    """`directory` is `trainer.default_local_dir`, and `role` the engine's that uses this."""

    directory: Path
    role: str

    @classmethod
    def above(cls, saved: Path, role: str) -> tuple[Self, str] | None:
        """And the step that `saved` is of. PPO has a folder for each role in the step's."""
        for folder in (saved, saved.parent):
            if folder.name.startswith(_STEP):
                return cls(folder.parent, role), folder.name.removeprefix(_STEP)
        return None

    def whole_step(self) -> str:
        """What a run would resume from after a crash now. It is empty if there is none."""
        step = self._named()
        for mark in self._marks(step):
            try:
                return mark.read_text()
            except FileNotFoundError:  # the other role has just finished
                continue
        return step

    def begin(self, step: str, roles: list[str]) -> None:
        whole = self.whole_step()
        self._folder(step).mkdir(parents=True, exist_ok=True)
        for role in roles:
            self._write(self._folder(step) / f"{_MARK}{role}", whole)

    def end(self, step: str, *, tracks: bool) -> None:
        """With `tracks`, the trainer has left the file to whichever role ends last."""
        (self._folder(step) / f"{_MARK}{self.role}").unlink(missing_ok=True)
        if tracks and not self._marks(step):
            self._write(self._file, step)

    def untrack_unfinished(self) -> None:
        named, whole = self._named(), self.whole_step()
        if named == whole:
            return
        _log.warning(
            "The save of %s did not finish, so a resume starts %s.",
            *(self._folder(named), f"from step {whole}" if whole else "anew"),
        )
        if whole:
            self._write(self._file, whole)
        else:
            self._file.unlink(missing_ok=True)

    @property
    def _file(self) -> Path:
        return self.directory / "latest_checkpointed_iteration.txt"

    def _folder(self, step: str) -> Path:
        return self.directory / f"{_STEP}{step}"

    def _marks(self, step: str) -> list[Path]:
        return sorted(self._folder(step).glob(f"{_MARK}*"))

    def _named(self) -> str:
        return self._file.read_text().strip() if self._file.exists() else ""

    def _write(self, path: Path, text: str) -> None:
        (draft := path.with_name(f".pgkit-draft-{self.role}")).write_text(text)
        draft.replace(path)
