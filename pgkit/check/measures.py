"""How far one tensor is from another, and what the numbers say of the cause."""

import math

import torch
from torch import Tensor

from pgkit.check.records import Report

# In fp32, sound programs differ by up to 1e-4, and the smallest known fault by 2e-2.
TOLERANCE = 5e-4
ROUNDING = 1e-6
ROLE_NAMES = {"tp": "TP", "cp": "CP", "pp": "PP", "expt_tp": "expert TP", "ep": "EP", "dp": "DP"}


def size_of(tensor: Tensor) -> float:
    return float(
        torch.linalg.vector_norm(tensor if tensor.is_floating_point() else tensor.double())
    )


def error_of(got: Tensor, right: Tensor, floor: float = 0.0) -> float:
    """The distance over the size of `right`. An element's size counts as `floor` at least."""
    if not got.is_floating_point() or got.dtype != right.dtype:
        got, right = got.double(), right.double()
    distance = size_of(got - right)
    if not math.isfinite(distance):  # equal infinities, as in masked logits, are no difference
        finite = right.isfinite()
        if not torch.allclose(got[~finite], right[~finite], equal_nan=True):
            return math.inf
        got, right = got[finite], right[finite]
        distance = size_of(got - right)
    if not distance:
        return 0.0
    size = max(size_of(right), floor * math.sqrt(right.numel()))
    return distance / size if size and math.isfinite(distance) else math.inf


def factor_between(got: Tensor, right: Tensor) -> float | None:
    """The number by which `right` must be multiplied to give `got`, if there is one."""
    if not (size := size_of(right)):
        return None
    factor = math.copysign(size_of(got) / size, float((got * right).sum()))
    return factor if error_of(got, right * factor) <= TOLERANCE else None


def times(factor: float) -> str:
    return f"is {factor:.4g} times what it should be" if factor else "is zero"


def cause_of_factor(factor: float, report: Report) -> str | None:
    sizes = {name: report.size(role) for role, name in ROLE_NAMES.items() if role != "dp"}
    if sizes["expert TP"] == sizes["TP"]:  # as in every dense model
        del sizes["expert TP"]
    for power, how in ((1, "summed over {} once too often"), (-1, "divided by the {} size")):
        names = [
            n for n, size in sizes.items() if size > 1 and abs(factor / size**power - 1) < 0.01
        ]
        if names:
            more = ", or not divided by its size" if power == 1 else ", or averaged for a sum"
            return f"it is {how.format(' or '.join(names))}{more}."
    return None
