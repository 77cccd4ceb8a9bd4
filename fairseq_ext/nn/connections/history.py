"""DLCL's weighted sums over all earlier layers, x_l = sum_k W[l, k] h_k, in memory linear in depth."""

from typing import Any

import torch
from torch import Tensor

from fairseq_ext.nn.ops.products import mix_rows, summing_in_float32

_HEADROOM = 256


class PlainHistory:
    """The history for any weights [L + 1, L + 1, n], where channel c uses W[l, k, c mod n]."""

    def __init__(self, weights: Tensor, window: int) -> None:
        self.rows = weights.unbind()
        self.window = window
        self.entries: list[Tensor] = []

    def push(self, entry: Tensor) -> Tensor:
        """Append h_l [B, T, d] and return x_l."""
        row = self.rows[len(self.entries)].to((self.entries or [entry])[0].dtype)
        self.entries.append(entry.unflatten(-1, (-1, row.size(1))))
        terms = list(zip(row.unbind(), self.entries, strict=False))[-self.window :]
        total = terms[0][0] * terms[0][1]
        for weight, earlier in terms[1:]:
            total = torch.addcmul(total, weight, earlier)
        return total.flatten(-2)


class TracedHistory:
    """The history for scalar weights [L + 1, L + 1] in an exported graph, which cannot write into a buffer."""

    BLOCK = 4  # Entries are joined in blocks, each of which then takes one product a row.

    def __init__(self, weights: Tensor) -> None:
        self.weights = weights
        self.blocks: list[Tensor] = []  # [BLOCK, B * T * d]
        self.rest: list[Tensor] = []  # [B, T, d]

    def push(self, entry: Tensor) -> Tensor:
        """Append h_l [B, T, d] and return x_l."""
        row = self.weights[len(self.blocks) * self.BLOCK + len(self.rest)]
        self.rest.append(entry)
        if len(self.rest) == self.BLOCK and len(self.weights) > 2 * self.BLOCK:
            self.blocks, self.rest = [*self.blocks, torch.stack(self.rest).flatten(1)], []
        first = len(self.blocks) * self.BLOCK
        terms = [weight * each for weight, each in zip(row[first:], self.rest, strict=False)]
        terms += [
            (part @ block).view(entry.shape)
            for part, block in zip(row[None].split(self.BLOCK, 1), self.blocks, strict=False)
        ]
        return sum(terms[1:], terms[0])


class _Buffers:
    """The tensors of a `ScalarHistory`. They are kept apart so that the autograd graph holds no reference cycle."""

    entries: Tensor  # [L + 1, B * T * d]
    weights: Tensor  # [L + 1, L + 1], in the entries' type
    grads: Tensor | None = None  # the same shape: the gradient of every x_l
    top = 0  # the highest row that the current backward pass went through


@summing_in_float32()
def _products(grads: Tensor, entries: Tensor) -> Tensor:
    """Compute grads @ entries.T. The kernel sums in float32, and divides before it rounds to float16."""
    if grads.dtype != torch.float16:
        return grads @ entries.T
    return torch.addmm(grads.new_zeros(()), grads, entries.T, alpha=1 / _HEADROOM).float() * _HEADROOM


class _Push(torch.autograd.Function):
    """One row's sum. Its backward pass can read the gradients of all higher rows, which have run by then."""

    @staticmethod
    def forward(ctx: Any, entry: Tensor, weights: Tensor, buffers: _Buffers, row: int, window: int) -> Tensor:
        ctx.save_for_backward(weights)
        ctx.buffers, ctx.row, ctx.window = buffers, row, window
        buffers.entries[row].view(entry.shape).copy_(entry)
        seen = slice(max(0, row + 1 - window), row + 1)
        return mix_rows(
            buffers.weights[row, seen], buffers.entries[seen], buffers.entries.new_empty(entry.shape)
        )

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (weights,), buffers, row = ctx.saved_tensors, ctx.buffers, ctx.row
        if buffers.grads is None:
            buffers.grads, buffers.top = buffers.entries.new_empty(row + 1, grad.numel()), row
        grads = buffers.grads
        grads[row].view(grad.shape).copy_(grad)
        readers = slice(row, min(row + ctx.window, buffers.top + 1))
        entry_grad = mix_rows(buffers.weights[readers, row], grads[readers], grads.new_empty(grad.shape))
        weights_grad = None
        if row == 0:
            if ctx.needs_input_grad[1]:  # One product gives every row's share.
                weights_grad = torch.zeros_like(weights)
                weights_grad[: len(grads), : len(grads)] = _products(grads, buffers.entries[: len(grads)])
                weights_grad = weights_grad.tril_().triu_(1 - ctx.window)
            buffers.grads = None
        return entry_grad, weights_grad, None, None, None


class ScalarHistory:
    """The fast history for scalar weights [L + 1, L + 1]: one matrix product a row, forward and backward."""

    def __init__(self, weights: Tensor, window: int) -> None:
        self.weights = weights
        self.window = window
        self.row = -1
        self.buffers = _Buffers()

    def push(self, entry: Tensor) -> Tensor:
        """Append h_l [B, T, d] and return x_l."""
        self.row += 1
        if self.row == 0:
            self.buffers.entries = entry.new_empty(len(self.weights), entry.numel())
            self.buffers.weights = self.weights.detach().to(entry.dtype)
        return _Push.apply(entry, self.weights, self.buffers, self.row, self.window)
