"""The second run: compare what the program computes with the first run's records, as it goes.

It takes the first run's weights at the start, its gradients before each update, and its weights
after, so that rounding does not pile up and each difference is a new one.
"""

import functools
import math
import re
from collections import Counter
from typing import Any

import attrs
import torch
from torch import Tensor

from pgkit.check import activations, parameters
from pgkit.check.activations import Fit
from pgkit.check.doubts import Doubts
from pgkit.check.first_run import FirstRun, RankPiece, mask_of
from pgkit.check.measures import ROUNDING, TOLERANCE, error_of, size_of
from pgkit.check.models import Held, flat, view_of
from pgkit.check.observer import Gradient
from pgkit.check.parameters import Misfit
from pgkit.check.records import MODEL_ROLES, Key, Portion, Report, Spot
from pgkit.check.verdict import Difference, IncomparableError, Kind
from pgkit.layout.ranks import name_ranks

_FOR_THE_LOSS = re.compile("label|target|loss")
# A gradient that should be zero, as a key's bias has, is all rounding. So it is measured against
# this share of the typical gradient at least.
_SMALLEST_GRADIENT = 0.01
_FAINT = 10 * TOLERANCE * _SMALLEST_GRADIENT  # below this, an error of 10% would not show
_SUBJECTS = {
    "output": "the output of",
    "output gradient": "the gradient of the output of",
    "gradient": "the gradient of",
    "weight": "the update of",
}


@attrs.frozen
class _Suspect:
    """An activation that did not fit, and when in its pass it came."""

    spot: Spot
    tick: int
    fit: Fit


class Reference:
    def __init__(self, first: FirstRun, report: Report) -> None:
        self._first, self._report = first, report
        self._models: list[str] = []
        self._keys: set[Key] = set()
        self._tick = 0
        self._ticks: dict[Held, int] = {}
        self._hooks: list[Any] = []
        self._inputs: set[Spot] = set()
        self._is_padded = self._is_in_runs = False
        self._norm_gap = 0.0
        self._doubts, self._is_explained = Doubts(first), False
        self._has_same_data: dict[tuple[int, str, int], bool] = {}  # by pass without gradients
        # Of the step under way:
        self._suspects: list[_Suspect] = []
        self._wrong_output = False
        self._wrong_gradients: dict[Held, Misfit] = {}
        self._wrong_norm: Difference | None = None
        self._norms = 0

    def begin(self, tensors: list[Held]) -> None:
        self._require_unsplit(tensors)
        new = {held.model for held in tensors}.difference(self._models)
        for model in new:
            self._models.append(model)
            lists = self._report.lists.items()
            self._first.align(model, {path: n for (own, path, _), n in lists if own == model})
        drift = None
        for held in tensors:
            name = self._name(held.model, held.path)
            for part in held.parts:
                self._keys.add(part.key)
                pieces = self._first.pieces(("weight", 0), part, name)
                if sum(box.numel for box in {piece.box for piece in pieces}) < part.box.numel:
                    raise IncomparableError(
                        f"Without model parallelism the model has {name}, which the first run "
                        f"{'has only in part' if pieces else 'lacks'}. A layer must have one name "
                        "on every layout, or a layer_number."
                    )
                drift = drift or self._drift(held, pieces, 0)
                self._doubts.see(held, name, part, pieces, is_loose=not new)
                parameters.overwrite(view_of(flat(held.tensor), part), pieces)
            if held.tensor.requires_grad:
                note = functools.partial(self._note_gradient, held)
                self._hooks.append(held.tensor.register_hook(note))
        if self._doubts.is_split:
            self._report.traits.add("split")
        self._conclude(drift)

    def activation(self, spot: Spot, stage: int, tensor: Tensor) -> None:
        stages = self._first.stages_at(spot)
        if spot.kind == "input":
            compare = self._compare_input if spot.microbatch >= 0 else self._note_data
            return compare(spot, tensor, stages)
        if spot.microbatch < 0 and not self._has_same_data.get(spot[1:4]):
            return None
        is_output = spot.kind == "output"
        self._tick = 0 if is_output else self._tick + 1
        fits = []
        for records in reversed(stages if spot.path else stages[-1:]):
            pieces = self._first.pieces_of(records)
            if fit := activations.fit(tensor, pieces, is_gradient=not is_output):
                fits.append(fit)
                if not fit.ranks:
                    break
        best = min(fits, key=lambda fit: fit.error, default=None)
        if best and not best.ranks:
            self._report.compared[spot.kind].add(spot)
            if is_output:  # then what did not fit inside it was only split in another way
                self._suspects = [s for s in self._suspects if not _is_inside(s.spot, spot)]
            return None
        self._report.compared["unplaced"].add(spot)
        if best:
            self._suspects.append(_Suspect(spot, self._tick, best))
            is_whole = tensor.numel() > 1 or self._first.own[0].size("cp") == 1
            is_plain = is_whole and not (best.is_partial or self._is_padded)
            self._wrong_output |= is_output and not spot.path and is_plain
        return None

    def gradients(self, step: int, gradients: list[Gradient]) -> None:
        runs = [g.elements[g.start : g.stop] for g in gradients if g.elements is not None]
        sizes = [size_of(run) for run in runs]
        if not all(map(math.isfinite, sizes)):
            raise IncomparableError(
                f"In step {step}, gradients are not finite even without model parallelism."
            )
        self._report.has_gradients |= any(sizes)
        typical = math.hypot(*sizes) / math.sqrt(sum(map(len, runs)) or 1)
        for gradient in gradients:
            held, size = gradient.held, gradient.held.tensor.numel()
            elements = torch.zeros(size) if gradient.elements is None else gradient.elements
            mask, taken = mask_of(size, gradient.start, gradient.stop), []
            for part in (part for part in held.parts if part.box.numel):
                own = view_of(elements, part)
                pieces = self._first.pieces(("gradient", step), part, held.path)
                if not pieces:  # no optimizer took it
                    pieces = [RankPiece(self._first.own[0], torch.zeros_like(own), _all_of(part))]
                valid = None if mask is None else view_of(mask, part)
                found = parameters.compare_gradient(
                    own, valid, pieces, _SMALLEST_GRADIENT * typical
                )
                self._report.largest_error = max(self._report.largest_error, found.error)
                if found.ranks:
                    self._wrong_gradients[held] = _joined(self._wrong_gradients.get(held), found)
                taken.append((own, pieces))
            for own, pieces in taken:
                parameters.overwrite(own, pieces)
            self._report.compared["gradient"].add((step, held.number))
            if len(run := elements[gradient.start : gradient.stop]) and held.tensor.requires_grad:
                is_faint = size_of(run) <= _FAINT * typical * math.sqrt(len(run))
                name = self._name(held.model, held.path)
                self._report.compared["faint" if is_faint else "clear"].add(name)

    def norm(self, step: int, norm: float, counted: dict[Held, Any]) -> None:
        for held, (is_counted, _) in counted.items():
            # A weight that is tied by hand has two keys, of which one counts.
            if sum(part.box.numel for part in held.parts) == held.tensor.numel():
                self._report.compared["norm"].add((step, held.number))
                self._wrong_norm = self._wrong_norm or self._compare_share(step, held, is_counted)
        gaps = {
            report.rank: abs(norms[self._norms] / norm - 1)
            for report in self._first.own
            if len(norms := report.norms.get(step, [])) > self._norms
        }
        self._norms += 1
        # torch adds up a tensor's squares in fp32, which loses more the longer the tensor is.
        longest = max((held.tensor.numel() for held in counted), default=0)
        allowed = TOLERANCE + longest * 1e-9
        if ranks := tuple(rank for rank, gap in gaps.items() if not gap <= allowed):
            cause = "the gradients are right, so the norm is summed over the wrong ranks."
            summary, gap = "the gradient norm differs.", max(gaps.values())
            wrong = Difference("norm", "the gradient norm", summary, step, ranks, gap, cause)
            self._wrong_norm = self._wrong_norm or wrong
        self._norm_gap = max([self._norm_gap, *gaps.values()])

    def end_step(self, step: int, tensors: list[Held]) -> None:
        self._require_same_work(step)
        found = self._first_in_the_passes(step) or self._wrong_norm
        for held in (held for held in tensors if held.is_updated):
            found = found or self._compare_weight(step, held)
        self._conclude(found)
        self._suspects, self._wrong_output, self._norms = [], False, 0

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _name(self, model: str, path: str) -> str:
        return path if path and len(self._models) == 1 else f"{model}.{path}".rstrip(".")

    def _note_gradient(self, held: Held, _gradient: object) -> None:
        self._tick += 1
        self._ticks[held] = self._tick

    def _require_unsplit(self, tensors: list[Held]) -> None:
        split = [role.upper() for role in MODEL_ROLES if self._report.size(role) > 1]
        owned: Counter[Key] = Counter()
        for held in tensors:
            for part in held.parts:
                owned[part.key] += part.box.numel
        split += [
            held.path
            for held in tensors
            if any(owned[part.key] < math.prod(part.whole) for part in held.parts)
        ]
        if split:
            raise IncomparableError(
                f"The reference did not lose its model parallelism: {split[0]} still spans several "
                "ranks. Give --reference the arguments that turn it off."
            )

    def _require_same_work(self, step: int) -> None:
        first = self._first
        trained = {
            key
            for key, holders in first.holders.items()
            if any((("gradient", step), number) in report.runs for report, number, _ in holders)
        }
        for _, name, _ in sorted(trained - self._keys):
            raise IncomparableError(
                f"The first run trains {name}, which the model lacks without model parallelism."
            )
        ran = {spot[:4] for spot in self._inputs}
        for report in first.own:
            for spot, stages in report.spots.items():
                is_extra = spot.kind == "input" and spot.step == step and spot[:4] not in ran
                is_extra &= spot.microbatch >= 0
                # A pipeline may be filled up with microbatches that are all padding.
                if is_extra and any((first.read(report, b) > 0).any() for b in stages.values()):
                    raise IncomparableError(
                        f"The program runs fewer microbatches in step {step} without model "
                        "parallelism. Their number must not depend on the layout."
                    )

    def _note_data(self, spot: Spot, tensor: Tensor, stages: list[Any]) -> None:
        """A warm-up or a sampler may well run on other data, which is no reason to stop."""
        records = stages[-1 if _FOR_THE_LOSS.search(spot.path) else 0] if stages else []
        fit = activations.fit(tensor, self._first.pieces_of(records)) if records else None
        is_same = fit is not None and not fit.ranks
        self._has_same_data[spot[1:4]] = self._has_same_data.get(spot[1:4], True) and is_same

    def _compare_input(self, spot: Spot, tensor: Tensor, stages: list[Any]) -> None:
        self._inputs.add(spot)
        if not stages:
            if (tensor > 0).any() and not self._first.stages_at(
                spot._replace(kind="output", path="")
            ):
                raise IncomparableError(
                    f"The program runs more microbatches in step {spot.step} without model "
                    "parallelism. Their number must not depend on the layout."
                )
            return
        pieces = self._first.pieces_of(stages[-1 if _FOR_THE_LOSS.search(spot.path) else 0])
        fit = activations.fit(tensor, pieces)
        if fit and not fit.ranks and fit.error <= ROUNDING:
            self._is_in_runs |= fit.is_in_runs
        elif activations.is_same_data(tensor, pieces):
            self._is_padded = True
        else:
            ranks = (fit and fit.ranks) or [piece.report.rank for piece in pieces]
            raise IncomparableError(
                f"The program draws other data under another layout: {spot.path} differs in "
                f"microbatch {spot.microbatch + 1} of step {spot.step}, on "
                f"{name_ranks(ranks).lower()}.\nSeed the data by the DP rank alone, with a "
                "generator of its own."
            )

    def _first_in_the_passes(self, step: int) -> Difference | None:
        wrong = sorted(self._wrong_gradients, key=lambda held: self._ticks.get(held, math.inf))
        if not (wrong or (self._wrong_output and len(self._models) == 1)):
            return None
        names = tuple(self._name(held.model, held.path) for held in wrong)

        def described(kind: Kind, name: str, how: Fit | Misfit) -> Difference:
            summary, cause = f"{_SUBJECTS[kind]} {name} {how.remark}.", how.cause
            cause = cause or self._usual_cause(kind, name)
            return Difference(kind, name, summary, step, how.ranks, how.error, cause, names)

        outputs = [each for each in self._suspects if each.spot.kind == "output"]
        if outputs and outputs[0].spot.path.endswith("router") and outputs[0].fit.is_a_tie:
            raise IncomparableError(
                f"In step {step}, {outputs[0].spot.path} met a tie between two experts, which "
                "rounding decided in two ways. Try another seed, or fewer tokens."
            )
        behind = sorted(
            (
                each
                for each in self._suspects
                if each.spot.kind == "output gradient"
                and any(_is_below(held, each.spot) for held in wrong)
                and each.tick < self._ticks.get(wrong[0], math.inf)
            ),
            key=lambda each: each.tick,
        )
        for each in (*outputs, *behind):
            self._is_explained = each.fit.is_partial or each.fit.is_scaled
            return described(each.spot.kind, self._name(each.spot.model, each.spot.path), each.fit)  # type: ignore[arg-type]
        return described("gradient", names[0], self._wrong_gradients[wrong[0]]) if wrong else None

    def _usual_cause(self, kind: Kind, name: str) -> str | None:
        if kind == "output" and self._is_in_runs:
            return "each CP rank gets one run of the sequence, and not a piece from each end."
        if kind == "output" and name.endswith("router"):
            drops = "moe_expert_capacity_factor" in self._report.traits
            return "with a capacity factor, each rank drops tokens of its own." if drops else None
        if kind == "output" and self._first.begins_a_stage(name):
            return "it begins a pipeline stage, so that stage's input or layer offset is wrong."
        if kind == "gradient" and "router" in name.split("."):
            return "an auxiliary loss or a z-loss is weighed by each rank's own tokens."
        return None

    def _compare_share(self, step: int, held: Held, is_counted: bool) -> Difference | None:
        for part in held.parts:
            for group, elements in self._first.times_in_norm(step, part.key).items():
                share = elements / (math.prod(part.whole) or 1)
                if part.box.numel and share != is_counted:
                    name = self._name(held.model, held.path)
                    if share < 1:
                        summary = f"the gradient norm counts {share:.0%} of {name}."
                        cause = "it is split over ranks, and not marked tensor_model_parallel."
                    else:
                        summary = f"the gradient norm counts {name} {share:.3g} times."
                        cause = "it is a copy, but marked as split, or not marked as shared."
                    error = abs(share - is_counted)
                    return Difference("norm", name, summary, step, group, error, cause)
        return None

    def _compare_weight(self, step: int, held: Held) -> Difference | None:
        name, taken = self._name(held.model, held.path), []
        for part in held.parts:
            own = view_of(flat(held.tensor), part)
            pieces = self._first.pieces(("weight", step), part, name)
            if drift := self._drift(held, pieces, step):
                return drift
            if any(error_of(piece.values, own[piece.box.slices]) > ROUNDING for piece in pieces):
                before = own.clone()
                parameters.overwrite(before, self._first.pieces(("weight", step - 1), part, name))
                tolerance = TOLERANCE + 2 * self._norm_gap  # clipping passes the norm's error on
                found = parameters.compare_update(own, before, pieces, tolerance)
                if found.ranks:
                    summary = f"{_SUBJECTS['weight']} {name} {found.remark}."
                    return Difference(
                        "weight", name, summary, step, found.ranks, found.error, found.cause
                    )
            taken.append((own, pieces))
        for own, pieces in taken:
            parameters.overwrite(own, pieces)
        self._report.compared["weight"].add((step, held.number))
        return None

    def _drift(self, held: Held, pieces: list[RankPiece], step: int) -> Difference | None:
        if not (
            (held.is_parameter or held.is_updated) and (found := parameters.drift_among(pieces))
        ):
            return None
        name, over = self._name(held.model, held.path), found.remark
        if step:
            summary = f"the copies of {name} drift apart over {over}."
            cause = f"its gradient is not reduced over {over}, or its update differs by rank."
        else:
            summary = f"the copies of {name} differ over {over} from the start."
            cause = "each rank draws it with its own seed, and nothing broadcasts it."
        return Difference("copies", name, summary, step, found.ranks, found.error, cause)

    def _conclude(self, found: Difference | None) -> None:
        """A difference counts only if the two runs are known to have had the same weights."""
        if found:
            draws = "draws" in self._report.traits
            self._doubts.weigh(found, is_explained=self._is_explained, draws=draws)
        self._report.difference = found


def _all_of(part: Portion) -> Any:
    return part.box.within(part.box.offset)


def _joined(earlier: Misfit | None, later: Misfit) -> Misfit:
    ranks = sorted({*later.ranks, *(earlier.ranks if earlier else ())})
    return attrs.evolve(earlier or later, ranks=tuple(ranks))


def _is_inside(inner: Spot, outer: Spot) -> bool:
    return inner[:4] == outer[:4] and inner.path.startswith(outer.path and f"{outer.path}.")


def _is_below(held: Held, spot: Spot) -> bool:
    return held.model == spot.model and held.path.startswith(spot.path and f"{spot.path}.")
