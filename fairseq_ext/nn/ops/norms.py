"""The norms by name, for `--norm-type`."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fairseq_ext.nn.config import StackConfig
from fairseq_ext.utils.registry import Registry


@functools.cache
def apex_layer_norm() -> Any:
    """Return NVIDIA apex's fused kernel, if it is installed with its CUDA extension."""
    try:
        importlib.import_module("fused_layer_norm_cuda")
        return importlib.import_module("apex.normalization.fused_layer_norm").fused_layer_norm_affine
    except ImportError:
        return None


class LayerNorm(nn.LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        if x.is_cuda and not torch.compiler.is_compiling() and (fused := apex_layer_norm()):
            with torch.cuda.device(x.device):  # apex runs on the current device, wherever x is.
                return fused(x, self.weight, self.bias, self.normalized_shape, self.eps)
        return torch.layer_norm(x, self.normalized_shape, self.weight, self.bias, self.eps)


NORMS: Registry[Callable[[int], nn.Module]] = Registry("norm", {"ln": LayerNorm, "rms": nn.RMSNorm})


def register_norm(name: str, build: Callable[[int], nn.Module]) -> None:
    """Add a value of `--norm-type`. `build` is given the width."""
    NORMS.register(name, build)


def build_norm(config: StackConfig) -> nn.Module:
    """Build one of a stack's norms. An extension's norm chooses its own epsilon."""
    norm: Any = NORMS.choose(config.norm_type, "--norm-type")(config.embed_dim)
    if config.norm_type not in NORMS.providers:
        norm.eps = config.norm_eps
    return norm


class _UnitLength(torch.autograd.Function):
    """x / |x| along the last axis, with a written-out gradient that takes half of autograd's passes over memory."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        inverse = torch.linalg.vector_norm(x, dim=-1, keepdim=True).clamp_min_(1e-4).reciprocal_().to(x.dtype)
        ctx.save_for_backward(unit := x * inverse, inverse)
        return unit

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        unit, inverse = ctx.saved_tensors
        along = (grad * unit).sum(-1, keepdim=True).to(grad.dtype)
        return torch.addcmul(grad, unit, along, value=-1).mul_(inverse)


class QkNorm(nn.Module):
    """QK-norm: logit = gain * cos(q, k), with one learned gain (Henry et al. 2020)."""

    def __init__(self, gain: float) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.tensor([gain]))

    def forward(self, x: Tensor) -> Tensor:
        """Scale queries or keys [..., c] to unit length."""
        return _UnitLength.apply(x)

    def scale(self, q: Tensor) -> Tensor:
        """Multiply the queries by the gain, and by the root of c that attention will divide by."""
        return q * (self.gain * q.size(-1) ** 0.5).to(q.dtype)
