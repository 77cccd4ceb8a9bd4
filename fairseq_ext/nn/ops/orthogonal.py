"""Muon's approximate orthogonalisation by Newton-Schulz steps (Jordan et al. 2024).

    X = U / sqrt(|U U^T|),  then in each step:  A = X X^T,  X = (a + b A + c A^2) X

As in Polar Express (Amsel et al. 2025), each step has its own a, b and c: the odd quintic nearest to a constant over
the singular values that reach it, with 2% of room for rounding. Singular values from 0.16, 0.04, 0.01 and 0.0024 up
end between 0.66 and 1.24 after one, two, three and four steps.
"""

import contextlib
from collections.abc import Callable

import torch
from torch import Tensor

from fairseq_ext.nn.ops.products import suits_onednn, through_onednn

STEPS = 3
_LAST_TO_FIRST = (  # Further steps repeat the lowest row.
    (4.4899, -10.0008, 6.7460),
    (4.0199, -11.1425, 8.1030),
    (4.1367, -12.0845, 8.9281),
    (4.1648, -12.3186, 9.1342),
)
_ROOM = 1.02


def coefficients(steps: int) -> list[tuple[float, float, float]]:
    return [_LAST_TO_FIRST[min(left, len(_LAST_TO_FIRST)) - 1] for left in range(steps, 0, -1)]


def _polynomial(gram: Tensor, a: float, b: float, c: float) -> Tensor:
    factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
    factor.diagonal(dim1=1, dim2=2).add_(a)
    return factor


def orthogonalize(matrices: Tensor, steps: int = STEPS) -> Tensor:
    """Orthogonalise [N, m, n], in their own type."""
    with through_onednn() if suits_onednn(matrices, min(matrices.shape[1:])) else contextlib.nullcontext():
        return _iterated(matrices, coefficients(steps))


def _iterated(x: Tensor, steps: list[tuple[float, float, float]]) -> Tensor:
    tall = x.size(1) > x.size(2)  # Transposing would cost more than a product, so the sides change instead.
    times: Callable[[Tensor, Tensor], Tensor] = (lambda left, right: right @ left) if tall else torch.bmm
    gram = times(x, x.mT)
    square = torch.linalg.matrix_norm(gram, keepdim=True).mul_(_ROOM**2).add_(1e-14)
    gram, scale = gram.div_(square), square.rsqrt()
    # Each step multiplies X by a polynomial of A. So with a long X, a few steps can share its two long products.
    # Rounding errors in A grow with each of them, and bfloat16 bears only two.
    shared = 1 if max(x.shape[1:]) <= 1.5 * min(x.shape[1:]) else 2 if x.dtype == torch.bfloat16 else 4
    for first in range(0, len(steps), shared):
        gram = times(x, x.mT) if first else gram
        total = factor = _polynomial(gram, *steps[first])
        for step in steps[first + 1 : first + shared]:
            gram = factor @ gram @ factor
            factor = _polynomial(gram, *step)
            total = factor @ total
        x = times(total if first else total.mul_(scale), x)
    return x
