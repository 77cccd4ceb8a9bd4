"""Large float32 products through oneDNN, on the CPUs where torch's MKL is slow.

MKL leaves AVX-512 unused on AMD's processors. oneDNN compiles and keeps a kernel for each shape, so it gets only a
few round numbers of rows. The rest is padded, or left to MKL.
"""

import contextlib
import contextvars
import functools
import threading
from collections.abc import Iterator
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import functional as F

LEAST_WORK = 3_000_000  # Below this many multiply-adds, a call costs more than it saves.
_LEAST_ROWS = 16
_SETTING = threading.RLock()
_FEW_SHAPES = contextvars.ContextVar("few_shapes", default=False)


@contextlib.contextmanager
def through_onednn(wanted: bool = True) -> Iterator[None]:
    """Send products to oneDNN by allowing bfloat16. oneDNN then rounds only with AMX, which we never use it on."""
    matmul = cast(Any, torch.backends.mkldnn).matmul
    with _SETTING:
        before, matmul.fp32_precision = matmul.fp32_precision, "bf16" if wanted else "none"
        try:
            yield
        finally:
            matmul.fp32_precision = before


@contextlib.contextmanager
def summing_in_float32() -> Iterator[None]:
    """Make half-precision products on CUDA sum in float32. By default, cuBLAS may round their partial sums."""
    matmul = torch.backends.cuda.matmul
    names = "allow_fp16_reduced_precision_reduction", "allow_bf16_reduced_precision_reduction"
    with _SETTING, contextlib.ExitStack() as undo:
        for name in names:
            undo.callback(setattr, matmul, name, getattr(matmul, name))
            setattr(matmul, name, False)
        yield


def has_bf16_units() -> bool:
    """Tell whether this CPU multiplies bfloat16 in hardware. Every CPU with AMX has AVX-512's instructions too."""
    return torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()


@functools.cache
def onednn_is_faster() -> bool:
    """Tell whether this is an AMD processor with AVX-512, on which oneDNN keeps all of float32's bits."""
    cpu: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    if not (
        "AMD" in cpu.get("cpu_name", "") and cpu.get("avx512_f") and torch.backends.mkldnn.is_available()
    ):
        return False
    needs_all_bits = torch.full((256, 256), 1 + 2**-22, dtype=torch.float32, device="cpu")
    with through_onednn():
        return torch.equal(needs_all_bits @ torch.eye(256, dtype=torch.float32, device="cpu"), needs_all_bits)


@contextlib.contextmanager
def few_shapes(wanted: bool = True) -> Iterator[None]:
    """Promise that all products in here have a few round shapes, so that oneDNN can take them as they are."""
    with contextlib.ExitStack() as scope:
        if wanted and onednn_is_faster():
            scope.enter_context(through_onednn())
            scope.callback(_FEW_SHAPES.reset, _FEW_SHAPES.set(True))
        yield


def mix_rows(weights: Tensor, rows: Tensor, out: Tensor) -> Tensor:
    """Write weights [K] @ rows [K, n] into `out`, of n elements. For a single row MKL is the faster."""
    with through_onednn(False) if onednn_takes_all() else contextlib.nullcontext():
        torch.mm(weights[None].contiguous(), rows, out=out.view(1, -1))
    return out


def onednn_takes_all() -> bool:
    return _FEW_SHAPES.get()


def suits_onednn(x: Tensor, work: int) -> bool:
    """Tell whether oneDNN should multiply x [..., I], at `work` multiply-adds for each element."""
    return (
        not torch.compiler.is_compiling()
        and x.is_cpu
        and not onednn_takes_all()
        and x.numel() * work >= LEAST_WORK
        and x.numel() >= _LEAST_ROWS * x.size(-1)
        and x.dtype == torch.float32
        and not (torch.is_autocast_enabled("cpu") or torch._C._are_functorch_transforms_active())
        and not torch.jit.is_tracing()
        and onednn_is_faster()
    )


def _row_step(rows: int) -> int:
    """Return the step to round `rows` by, which leaves eight sizes between two powers of two."""
    return max(1 << rows.bit_length() >> 4, _LEAST_ROWS)


def _round_rows(rows: int) -> int:
    return rows - rows % _row_step(rows)


def multiply(a: Tensor, b: Tensor, out: Tensor, add: bool = False) -> Tensor:
    """Write a [N, I] @ b [I, O] into out [N, O], or `add` it."""
    if not (rows := suits_onednn(a, b.size(1)) and _round_rows(len(a))):
        return out.addmm_(a, b) if add else torch.mm(a, b, out=out)
    with through_onednn():
        out[:rows].addmm_(a[:rows], b, beta=int(add))
    if rows < len(a):
        out[rows:].addmm_(a[rows:], b, beta=int(add))
    return out


def sum_outer(a: Tensor, b: Tensor, out: Tensor, add: bool = False) -> Tensor:
    """Write a [N, O].T @ b [N, I] into out [O, I], or `add` it."""
    if not (rows := suits_onednn(a, b.size(1)) and _round_rows(len(a))):
        return out.addmm_(a.T, b, beta=int(add))
    with through_onednn():
        out.addmm_(a[:rows].T, b[:rows], beta=int(add))
    return out.addmm_(a[rows:].T, b[rows:]) if rows < len(a) else out


def _affine(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Project x after padding it to a round number of rows. A second product would read all the weights again."""
    rows = x.reshape(-1, x.size(-1))
    if missing := -len(rows) % _row_step(len(rows)):
        rows = torch.cat([rows, rows.new_zeros(missing, rows.size(1))])
    with through_onednn():
        out = F.linear(rows, weight, bias)
    return out.resize_(*x.shape[:-1], len(weight))  # This is no view, so the caller may overwrite it.


class _Affine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _affine(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), needed = ctx.saved_tensors, ctx.needs_input_grad
        rows, grad = x.reshape(-1, x.size(-1)), grad.reshape(-1, len(weight))
        if torch.is_grad_enabled():  # for second derivatives
            return (grad @ weight).view(x.shape), grad.T @ rows, grad.sum(0) if needed[2] else None
        return (
            multiply(grad, weight, grad.new_empty(rows.shape)).view(x.shape) if needed[0] else None,
            sum_outer(grad, rows, grad.new_empty(weight.shape)) if needed[1] else None,
            grad.sum(0) if needed[2] else None,
        )


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute F.linear, through oneDNN where that is faster."""
    if not suits_onednn(x, weight.size(0)):
        return F.linear(x, weight, bias)
    return _Affine.apply(x, weight, bias) if torch.is_grad_enabled() else _affine(x, weight, bias)
