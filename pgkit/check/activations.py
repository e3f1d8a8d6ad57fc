"""Fit the first run's pieces of an activation to the reference's whole.

Nothing declares how an activation is split, so every way that its shape allows is tried. A misfit
only shows where a fault begins: `reference.py` believes it once something that is declared differs.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator

import attrs
import torch
from torch import Tensor

from pgkit.check.first_run import RankPiece
from pgkit.check.measures import TOLERANCE, cause_of_factor, error_of, factor_between, times
from pgkit.kernels.zigzag import context_positions

_SAME_VALUES = 1e-5  # sorting hides most of a difference


@attrs.frozen
class Fit:
    """How well the pieces fit, in the best way of cutting the whole.

    Attributes:
        ranks: Those whose pieces do not fit.
        is_partial: Whether the pieces add up to the whole, as they may before a reduction.
        is_scaled: Whether all are the same multiple of what is right.
        is_in_runs: Whether CP cut it into one run for each rank, which is not Megatron's way.
        is_a_tie: Whether a few rows have their values in other columns, and nothing else differs.
    """

    error: float
    ranks: tuple[int, ...] = ()
    remark: str = "differs"
    cause: str | None = None
    is_partial: bool = False
    is_scaled: bool = False
    is_in_runs: bool = False
    is_a_tie: bool = False


@attrs.frozen
class _Cut:
    """The axes that CP and TP split. A gated layer's output is two runs, each split over TP."""

    cp_axis: int | None
    tp_axis: int | None
    zigzag: bool
    tp_runs: int

    def of(self, whole: Tensor, piece: RankPiece) -> Tensor:
        report = piece.report
        if (axis := self.cp_axis) is not None:
            if self.zigzag:
                own = context_positions(whole.size(axis), report.size("cp"))[report.index("cp")]
                whole = whole.index_select(axis, own)
            else:
                whole = whole.chunk(report.size("cp"), axis)[report.index("cp")]
        if (axis := self.tp_axis) is not None:
            runs = whole.unflatten(axis, (self.tp_runs, report.size("tp"), -1))
            whole = runs.select(axis + 1, report.index("tp")).flatten(axis, axis + 1)
        return whole


def _cuts(whole: Tensor, pieces: list[RankPiece]) -> Iterator[_Cut]:
    shape, report = pieces[0].values.shape, pieces[0].report
    if any(piece.values.shape != shape for piece in pieces) or len(shape) != whole.dim():
        return
    cp, tp = report.size("cp"), report.size("tp")
    axes = [[None, *range(whole.dim())] if size > 1 else [None] for size in (cp, tp)]
    for cp_axis, tp_axis in itertools.product(*axes):
        joined = [
            length * (cp if axis == cp_axis else 1) * (tp if axis == tp_axis else 1)
            for axis, length in enumerate(shape)
        ]
        if joined != list(whole.shape):
            continue
        can_zigzag = cp_axis is not None and whole.size(cp_axis) % (2 * cp) == 0
        can_gate = tp_axis is not None and shape[tp_axis] % 2 == 0
        for zigzag in (True, False) if can_zigzag else (False,):
            for runs in (1, 2) if can_gate else (1,):
                yield _Cut(cp_axis, tp_axis, zigzag, runs)


def fit(whole: Tensor, pieces: list[RankPiece], *, is_gradient: bool = False) -> Fit | None:
    """`None` if the shapes allow no comparison."""
    cp = pieces[0].report.size("cp")
    # Megatron's schedule may multiply a loss by the CP size, and DDP then divides by it.
    wholes = [whole * cp, whole] if is_gradient and cp > 1 else [whole]
    tried = []
    for right, cut in itertools.product(wholes, _cuts(whole, pieces)):
        errors = [error_of(piece.values, cut.of(right, piece)) for piece in pieces]
        if max(errors) <= TOLERANCE:
            return Fit(max(errors), is_in_runs=cut.cp_axis is not None and not cut.zigzag)
        tried.append((errors, right, cut))
    if not tried:
        return None
    tried.sort(key=lambda each: sum(each[0]))
    errors, right, cut = tried[0]
    if right.dim() == 2 and all(_is_a_tie(piece.values, cut.of(right, piece)) for piece in pieces):
        return attrs.evolve(_misfit(errors, pieces), is_a_tie=True)
    if any(_is_reordered(right, pieces, cut) for _, right, cut in tried):
        return Fit(0.0)
    explained = (_explain(errors, right, pieces, cut) for errors, right, cut in tried)
    return next(filter(None, explained), _misfit(tried[0][0], pieces))


def _misfit(errors: list[float], pieces: list[RankPiece]) -> Fit:
    wrong = (p.report.rank for p, error in zip(pieces, errors, strict=True) if error > TOLERANCE)
    return Fit(max(errors), tuple(wrong))


def _is_reordered(right: Tensor, pieces: list[RankPiece], cut: _Cut) -> bool:
    """As packed sequences under CP are, and a projection of several sections under TP."""
    if cut.cp_axis is None and cut.tp_axis is None:
        return False
    copies = defaultdict(list)
    for piece in pieces:
        cp, tp = piece.report.index("cp"), piece.report.index("tp")
        copies[cut.cp_axis is None and cp, cut.tp_axis is None and tp].append(
            piece.values.flatten()
        )
    ordered = right.flatten().sort().values
    return all(
        len(joined) == len(ordered) and error_of(joined.sort().values, ordered) <= _SAME_VALUES
        for joined in map(torch.cat, copies.values())
    )


def _is_a_tie(got: Tensor, right: Tensor) -> bool:
    if not got.is_floating_point():
        return False
    moved = int(((got == 0) != (right == 0)).any(-1).sum())
    is_rare = moved <= max(1, len(got) // 100)
    return is_rare and error_of(got.sort().values, right.sort().values) <= _SAME_VALUES


def _explain(errors: list[float], right: Tensor, pieces: list[RankPiece], cut: _Cut) -> Fit | None:
    misfit, first = _misfit(errors, pieces), pieces[0]
    for role, axis in (("tp", cut.tp_axis), ("cp", cut.cp_axis)):
        peers = [p.values for p in pieces if p.report.rank in first.report.groups.get(role, ())]
        if axis is not None or len(peers) < 2:
            continue
        total, name = torch.stack(peers).sum(0), role.upper()
        for word, joined in (("sum", total), ("mean", total / len(peers))):
            if error_of(joined, cut.of(right, first)) <= TOLERANCE:
                remark = f"is each {name} rank's own part; their {word} is right"
                cause = f"a reduction over {name} is missing, or runs on another group."
                return attrs.evolve(misfit, remark=remark, cause=cause, is_partial=True)
    got, own = (each.flatten().sort().values for each in (first.values, cut.of(right, first)))
    if errors[0] > TOLERANCE and error_of(got, own) <= _SAME_VALUES:
        cause = "the ranks' shards are joined in the wrong order, or along the wrong axis."
        return attrs.evolve(misfit, remark="has the right values in another order", cause=cause)
    found = [factor_between(piece.values, cut.of(right, piece)) for piece in pieces]
    if len(factors := [each for each in found if each is not None]) < len(pieces):
        return None
    if max(factors) - min(factors) <= TOLERANCE * abs(factors[0]):
        cause_found = cause_of_factor(factors[0], first.report)
        return attrs.evolve(misfit, remark=times(factors[0]), cause=cause_found, is_scaled=True)
    remark = f"is {min(factors):.3g} to {max(factors):.3g} times what it should be, by rank"
    cause = "each rank takes a mean over its own tokens, and their numbers differ."
    if cut.cp_axis is not None:
        cause += " Under CP, sum the loss and set calculate_per_token_loss."
    return attrs.evolve(misfit, remark=remark, cause=cause)


def is_same_data(whole: Tensor, pieces: list[RankPiece]) -> bool:
    """Whether the pieces hold the whole's values in any order, beside padding of 0 or below."""

    def real(*tensors: Tensor) -> Tensor:
        values = torch.cat([tensor.flatten() for tensor in tensors]).double()
        return values[values != 0 if whole.is_floating_point() else values > 0].sort().values

    right = real(whole)
    across_cp = defaultdict(list)
    for piece in pieces:
        across_cp[piece.report.index("tp")].append(piece.values)
    # A shuffle of the same shape is other data: only a cut or padding moves tokens.
    if all(piece.values.shape == whole.shape for piece in pieces):
        return False
    return real(*(piece.values for piece in pieces)).equal(right) or all(
        real(*values).equal(right) for values in across_cp.values()
    )
