"""Number a program's own layers through the whole pipeline, as the reference has them."""

import itertools
import re
from collections.abc import Mapping

import attrs

from pgkit.check.records import Report


def renumber(reports: list[Report], model: str, path: str, length: int) -> None:
    """Join the stages' lists at `path`, if they add up to the reference's `length`."""
    lengths = {
        (chunk, report.index("pp")): own
        for report in reports
        for (*where, chunk), own in report.lists.items()
        if where == [model, path]
    }
    if len(lengths) < 2 or sum(lengths.values()) != length:
        return
    stages = sorted(lengths)
    sums = itertools.accumulate((lengths[stage] for stage in stages), initial=0)
    starts = dict(zip(stages, sums, strict=False))
    for report in reports:
        own = {chunk: start for (chunk, pp), start in starts.items() if pp == report.index("pp")}
        _shift(report, model, path, own)


def _shift(report: Report, model: str, path: str, starts: Mapping[int, int]) -> None:
    index = re.compile(rf"^({re.escape(path and f'{path}.')})(\d+)")

    def shifted(label: str, name: str, chunk: int) -> str:
        start = starts.get(chunk, 0) if label == model else 0
        return index.sub(lambda found: f"{found[1]}{int(found[2]) + start}", name)

    for number, parts in report.parts.items():
        for at, part in enumerate(parts):
            label, key, stacked = part.key
            key = shifted(label, key, report.chunk_of[number])
            parts[at] = attrs.evolve(part, key=(label, key, stacked))
    before, report.spots = report.spots, {}
    for spot, chunks in before.items():
        for chunk, blob in chunks.items():
            moved = spot._replace(path=shifted(spot.model, spot.path, chunk))
            report.spots.setdefault(moved, {})[chunk] = blob
