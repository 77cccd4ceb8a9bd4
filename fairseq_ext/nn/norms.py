"""The norms by name, for `--norm-type`."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fairseq_ext.utils.registry import Registry


@functools.cache
def apex_layer_norm() -> Any:
    """NVIDIA apex's fused kernel, if it is installed with its CUDA extension."""
    try:
        importlib.import_module("fused_layer_norm_cuda")
        return importlib.import_module("apex.normalization.fused_layer_norm").fused_layer_norm_affine
    except ImportError:
        return None


class LayerNorm(nn.LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        if x.is_cuda and not torch.compiler.is_compiling() and (fused := apex_layer_norm()):
            return fused(x, self.weight, self.bias, self.normalized_shape, self.eps)
        return torch.layer_norm(x, self.normalized_shape, self.weight, self.bias, self.eps)


NORMS: Registry[Callable[[int], nn.Module]] = Registry(
    "norm", {"ln": LayerNorm, "rms": functools.partial(nn.RMSNorm, eps=1e-5)}
)


def register_norm(name: str, build: Callable[[int], nn.Module]) -> None:
    """Add a value of `--norm-type`. `build` is given the width."""
    NORMS.register(name, build)


def build_norm(name: str, dim: int) -> nn.Module:
    return NORMS.choose(name, "--norm-type")(dim)
