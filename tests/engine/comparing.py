"""Compare two computations by their results and their gradients."""

import torch
from torch.testing import assert_close


def leaves(*shapes, dtype=torch.float32):
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


def assert_same_function(found, expected, inputs):
    assert_close(found, expected)
    grad = torch.randn_like(expected)
    of_both = [torch.autograd.grad(y, inputs, grad, retain_graph=True) for y in (found, expected)]
    assert_close(*of_both, atol=1e-5, rtol=1e-4)
