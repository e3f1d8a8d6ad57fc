"""Compare a parameter's gradient or value with the first run's pieces of it."""

import attrs
import torch
from torch import Tensor

from pgkit.check.first_run import RankPiece
from pgkit.check.measures import (
    ROLE_NAMES,
    ROUNDING,
    TOLERANCE,
    cause_of_factor,
    error_of,
    factor_between,
    size_of,
    times,
)

_UNSUMMED = {
    "tp": "the parameter is whole on each TP rank, but sees only that rank's heads, features or "
    "tokens, and nothing sums its gradient over TP.",
    "cp": "gradients are reduced over DP alone, and not over DP and CP.",
    "pp": "the gradients of a tied weight are not summed over the stages that hold it.",
}


@attrs.frozen
class Misfit:
    error: float
    ranks: tuple[int, ...]
    remark: str = "differs"
    cause: str | None = None


def _both(*masks: Tensor | None) -> Tensor | None:
    given = [mask for mask in masks if mask is not None]
    return torch.stack(given).all(0) if given else None


def _where(values: Tensor, mask: Tensor | None) -> Tensor:
    return values if mask is None else values.where(mask, 0)


def overwrite(own: Tensor, pieces: list[RankPiece]) -> None:
    for piece in pieces:
        target = own[piece.box.slices]
        target.copy_(
            piece.values if piece.valid is None else piece.values.where(piece.valid, target)
        )


def compare_gradient(
    own: Tensor, valid: Tensor | None, pieces: list[RankPiece], floor: float
) -> Misfit:
    """The result has no ranks if all pieces are right. `valid` says which of `own` count."""

    def mask(piece: RankPiece) -> Tensor | None:
        return _both(piece.valid, None if valid is None else valid[piece.box.slices])

    # A small piece, such as a few rows of an embedding, is measured against the whole.
    floor = max(floor, 0.1 * size_of(_where(own, valid)) / own.numel() ** 0.5)
    errors = {}
    for piece in pieces:
        shared = mask(piece)
        got, right = _where(piece.values, shared), _where(own[piece.box.slices], shared)
        errors[piece] = error_of(got, right, floor)
    worst = max(errors, key=errors.__getitem__)
    ranks = sorted({piece.report.rank for piece, error in errors.items() if error > TOLERANCE})
    misfit = Misfit(errors[worst], tuple(ranks))
    if not ranks:
        return misfit
    right = own[worst.box.slices]
    for role, name in ROLE_NAMES.items():
        group = worst.report.groups.get(role, ())
        peers = [p for p in pieces if p.box == worst.box and p.report.rank in group]
        if len(peers) < 2 or all(p.values.equal(worst.values) for p in peers):
            continue
        shared = _both(*map(mask, peers))
        total = _where(torch.stack([piece.values for piece in peers]).sum(0), shared)
        for word, joined in (("sum", total), ("mean", total / len(peers))):
            if total.any() and error_of(joined, _where(right, shared)) <= TOLERANCE:
                remark = f"is each {name} rank's own part; their {word} is right"
                cause = _UNSUMMED.get(role, f"nothing reduces it over {name}.")
                return attrs.evolve(misfit, remark=remark, cause=cause)
    shared = mask(worst)
    factor = factor_between(_where(worst.values, shared), _where(right, shared))
    if factor is None:
        return misfit
    clipped = "it is scaled or clipped by a number of each rank's own." if factor else None
    cause_found = cause_of_factor(factor, worst.report) or clipped
    return attrs.evolve(misfit, remark=times(factor), cause=cause_found)


def drift_among(pieces: list[RankPiece]) -> Misfit | None:
    """The first two copies of a weight that are not the same."""
    first: dict[object, RankPiece] = {}
    for piece in pieces:
        other = first.setdefault(piece.box, piece)
        if other is not piece and (error := error_of(piece.values, other.values)) > ROUNDING:
            groups = piece.report.groups
            shared = (
                n for role, n in ROLE_NAMES.items() if other.report.rank in groups.get(role, ())
            )
            is_replica = other.report.rank in groups.get("dp", ())
            over = "DP" if is_replica else next(shared, "DP")
            return Misfit(error, tuple(sorted({other.report.rank, piece.report.rank})), over)
    return None


def compare_update(
    own: Tensor, before: Tensor, pieces: list[RankPiece], tolerance: float
) -> Misfit:
    """Errors are measured against the update, which is far smaller than the weight."""
    errors = {}
    for piece in pieces:
        old, new = before[piece.box.slices], own[piece.box.slices]
        if error_of(piece.values, new) > ROUNDING:
            errors[piece] = error_of(piece.values - old, new - old)
    ranks = sorted({piece.report.rank for piece, error in errors.items() if error > tolerance})
    if not ranks:
        return Misfit(0.0, ())
    worst = max(errors, key=errors.__getitem__)
    old = before[worst.box.slices]
    factor = factor_between(worst.values - old, own[worst.box.slices] - old)
    cause = "the gradients are right, so the rule or the rate of the update depends on the layout."
    return Misfit(
        errors[worst], tuple(ranks), "differs" if factor is None else times(factor), cause
    )
