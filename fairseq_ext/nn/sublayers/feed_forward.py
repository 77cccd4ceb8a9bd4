"""The position-wise feed-forward sublayer."""

from torch import Tensor, nn

from fairseq_ext.nn.context import Context
from fairseq_ext.nn.ops.activations import ACTIVATIONS
from fairseq_ext.nn.ops.dropout import Dropout
from fairseq_ext.nn.ops.linear import Linear
from fairseq_ext.nn.sublayers.branch import Branch


class FeedForward(Branch):
    parts: tuple[str, ...] = ()  # the matrices fused in fc1, if it has several

    def __init__(
        self, dim: int, inner_dim: int, activation: str = "relu", dropout: float = 0.0, *, bias: bool = True
    ) -> None:
        super().__init__()
        self.fc1 = Linear(dim, max(len(self.parts), 1) * inner_dim, bias=bias, parts=self.parts)
        self.activation = ACTIVATIONS[activation]()
        self.dropout = Dropout(dropout)
        self.fc2 = Linear(inner_dim, dim, bias=bias)

    def forward(self, x: Tensor, context: Context | None = None) -> Tensor:
        packing = context.packing if context else None
        hidden = self.fc1(x.flatten(0, -2))  # [B * T, inner_dim]. It is no view, so it is cheap to overwrite.
        if isinstance(self.activation, nn.ReLU):
            hidden = self.dropout.after_relu_(hidden, packing)
        else:
            hidden = self.dropout(self.activation(hidden), packing)
        return self.fc2(hidden).view(x.shape)

    def value_weights(self) -> list[Tensor]:
        return [self.fc1.weight, self.fc2.weight]


class GatedFeedForward(FeedForward):
    """The gated form, W2 (act(Wg x) * W1 x) (Shazeer 2020)."""

    parts = ("gate", "fc1")

    def forward(self, x: Tensor, context: Context | None = None) -> Tensor:
        gate, value = self.fc1(x).chunk(2, dim=-1)
        return self.fc2(self.dropout(self.activation(gate) * value, context.packing if context else None))
