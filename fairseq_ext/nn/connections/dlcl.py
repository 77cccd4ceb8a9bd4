"""DLCL: the dynamic linear combination of layers (Wang et al. 2019), as the released code computes it.

pre-norm:   x_{l+1} = sum_{k<=l} W[l,k] N_k(y_k)
post-norm:  x_{l+1} = N_l(sum_{k<=l} W[l,k] y_k)

y_0 is the embedding, y_l the output of layer l, and N_0 the identity. In the block-wise, or sparse, form
(Li et al. 2020) l counts blocks of layers, and inside a block each layer reads the one below it.
"""

import itertools
import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from fairseq_ext.nn.config import StackConfig
from fairseq_ext.nn.connections.base import Connection, Reader
from fairseq_ext.nn.connections.history import PlainHistory, ScalarHistory, TracedHistory
from fairseq_ext.nn.connections.ode import OdeConnection
from fairseq_ext.nn.ops.dropout import Dropout
from fairseq_ext.nn.ops.norms import build_norm
from fairseq_ext.utils.errors import UserError


class Dlcl(OdeConnection):
    growable = True
    is_traced = False  # whether this is a copy from which an ONNX graph is recorded
    visible: Tensor  # [blocks + 1, blocks + 1, 1], True where row l reads source k

    def __init__(self, config: StackConfig) -> None:
        super().__init__(config, config.dlcl.history_block_size if config.dlcl.history_norm else None)
        dlcl, dim = config.dlcl, config.embed_dim
        ends = [*range(0, self.depth, dlcl.history_block_size), self.depth]  # The last block may be shorter.
        self.rows = {layer: row for row, layer in enumerate(ends)}  # for each output that is mixed
        rows = len(ends)
        channels = dim if dlcl.weight_type == "vector" else int(dlcl.weight_type.partition("_")[2] or 1)
        if dim % channels:
            raise UserError(f"--weight-type {dlcl.weight_type}: {channels} does not divide the width {dim}")
        if dlcl.normalize_embedding and not dlcl.history_norm:
            raise UserError("--normalize-embedding True contradicts --no-history-norm; drop one")
        self.normalize_before = config.normalize_before
        self.softmax = dlcl.normalize_learned_weight
        self.window = rows if dlcl.history_window_size == -1 else dlcl.history_window_size

        visible = torch.ones(rows, rows).tril().triu(1 - self.window)[..., None]
        initial = (
            visible / visible.sum(1, keepdim=True) if dlcl.init_value == "avg" else torch.ones_like(visible)
        )
        self.register_buffer("visible", visible.bool(), persistent=False)
        self.weight = nn.Parameter(initial.repeat(1, 1, channels), requires_grad=dlcl.learnable)
        normed = [dlcl.normalize_embedding] + [dlcl.history_norm] * (rows - 1)
        self.norms = nn.ModuleList(build_norm(config) if wanted else nn.Identity() for wanted in normed)
        self.dropout = Dropout(dlcl.history_dropout)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Dlcl":
        """Keep the mixing weights in float32 when the model is cast to float16.

        Their gradients sum over a whole batch's activations, and are so large that they would hold the loss scale down.
        """

        def convert(tensor: Tensor) -> Tensor:
            changed = fn(tensor)
            keep_float32 = changed.dtype == torch.float16 and (
                tensor is self.weight or tensor is self.weight.grad
            )
            return tensor.to(changed.device, torch.float32) if keep_float32 else changed

        return super()._apply(convert, recurse)

    def _weights(self) -> Tensor:
        if self.softmax:
            return self.weight.masked_fill(~self.visible, -math.inf).softmax(1)
        return self.weight * self.visible

    def mixing_weights(self) -> Tensor:
        weights = self._weights()
        ends = torch.tensor(list(self.rows), device=weights.device)
        by_layer = torch.eye(self.depth + 1).to(weights)[..., None].repeat(1, 1, weights.size(2))
        return by_layer.index_put((ends[:, None], ends), weights)

    def inherit(self, other: Connection) -> None:
        assert isinstance(other, Dlcl)
        super().inherit(other)
        rows = min(len(self.rows), len(other.rows))
        self.weight.detach()[:rows, :rows] = other.weight.detach()[:rows, :rows]
        self.norms[:rows].load_state_dict(other.norms[:rows].state_dict())

    def begin(self) -> Reader:
        weights = self._weights()
        history: PlainHistory | ScalarHistory | TracedHistory
        if weights.size(2) > 1:
            history = PlainHistory(weights, self.window)
        elif self.is_traced or (torch.compiler.is_compiling() and not self.training):
            history = TracedHistory(weights[..., 0])
        else:
            history = ScalarHistory(weights[..., 0], self.window)
        layers = itertools.count()

        def read(y: Tensor) -> Tensor:
            if (row := self.rows.get(next(layers))) is None:
                return y
            norm = self.norms[row]
            x = history.push(norm(y) if self.normalize_before or row == 0 else y)
            return self.dropout(x if self.normalize_before else norm(x))

        return read
