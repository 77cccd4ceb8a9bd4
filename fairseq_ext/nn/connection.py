"""The contract of a connection, which decides what each layer reads."""

from collections.abc import Callable

from torch import Tensor, nn

from fairseq_ext.nn.config import StackConfig

# Called with y_0 (the embedding), then each layer's output y_1 ... y_L; returns what comes next reads.
Reader = Callable[[Tensor], Tensor]


class Connection(nn.Module):
    """By default a layer reads the one below it."""

    residual_scale = 1.0  # on the skip path of every post-norm sublayer
    init_gain = 1.0  # on every branch's value weights, at initialisation
    prunable = False  # whether layers can be removed after training
    growable = False  # whether layers can be added during training

    def __init__(self, config: StackConfig) -> None:
        super().__init__()
        self.depth = len(config.layers)

    def begin(self) -> Reader:
        """The reader for one pass. Whatever it remembers lives in it, never on the module."""
        return lambda y: y

    def inherit(self, other: "Connection") -> None:
        """Take what `other`, of the same kind but another depth, has learned for the layers that both have."""

    def mixing_weights(self) -> Tensor | None:
        """[rows, L + 1, n]: how much of each of y_0 ... y_L the learned or fixed mixtures take."""
        return None
