"""The first run: stream what the program computes to disk."""

import contextlib
from typing import Any

from torch import Tensor

from pgkit.check.models import Held, flat
from pgkit.check.observer import Gradient
from pgkit.check.records import Blob, CheckJob, Report, Spot, Stretch


class FirstRunWriter:
    def __init__(self, job: CheckJob, report: Report) -> None:
        self._report = report
        self._stream = job.stream(report.rank).open("wb", buffering=0)

    def begin(self, tensors: list[Held]) -> None:
        self._report.parts |= {held.number: held.parts for held in tensors}
        self.end_step(0, tensors)

    def activation(self, spot: Spot, stage: int, tensor: Tensor) -> None:
        stages = self._report.spots.setdefault(spot, {})
        if stage not in stages:
            stages[stage] = self._write(tensor)

    def gradients(self, step: int, gradients: list[Gradient]) -> None:
        for each in gradients:
            blob = (
                None
                if each.elements is None
                else self._write(each.elements[each.start : each.stop])
            )
            run = Stretch(each.held.tensor.numel(), each.start, each.stop, blob)
            self._report.runs.setdefault((("gradient", step), each.held.number), run)

    def norm(self, step: int, norm: float, counted: dict[Held, Any]) -> None:
        self._report.norms.setdefault(step, []).append(norm)
        self._report.in_norm |= {(step, held.number): how for held, how in counted.items()}

    def end_step(self, step: int, tensors: list[Held]) -> None:
        for held in tensors:
            if held.is_updated or not step:
                size, blob = held.tensor.numel(), self._write(flat(held.tensor))
                self._report.runs[("weight", step), held.number] = Stretch(size, 0, size, blob)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            if self._report.refusal:  # a full disk must still take the report
                self._stream.truncate(0)
        self._stream.close()

    def _write(self, tensor: Tensor) -> Blob:
        array = tensor.contiguous().numpy()
        blob = Blob(self._stream.tell(), array.shape, array.dtype.str)
        left = array.reshape(-1).view("u1").data
        try:
            while left:
                left = left[self._stream.write(left) :]
        except OSError as error:
            raise OSError(
                f"The records do not fit in {self._stream.name}: {error.strerror}. Point TMPDIR "
                "at a larger disk, or check a smaller model."
            ) from error
        return blob
