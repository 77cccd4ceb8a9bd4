"""The base class of a connection, which decides what each layer reads."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from fairseq_ext.nn.config import StackConfig
from fairseq_ext.nn.context import Context
from fairseq_ext.utils.errors import UserError

# Called with y_0 (the embedding), then each layer's output y_1 ... y_L; returns the next layer's input.
Reader = Callable[[Tensor], Tensor]


class BoundSublayer:
    """A sublayer within one forward pass, for a connection that acts between sublayers."""

    def __init__(self, layer: "BoundLayer", module: Any, index: int) -> None:
        self._layer, self._module = layer, module
        self.index = index  # among all sublayers of the stack
        self.norm: nn.Module = module.norm

    def __call__(self, x: Tensor) -> Tensor:
        """Run the whole sublayer, with its skip path."""
        return self._layer._call(self._module, x)

    def branch(self, x: Tensor) -> Tensor:
        """Run it without the skip path: Drop(G(norm(x))) under pre-norm, and Drop(G(x)) under post-norm."""
        return self._layer._call(self._module, x, False)


class BoundLayer:
    """A layer within one forward pass. Calling it applies the masks, the cache, recomputation and compiling."""

    def __init__(
        self, module: Any, first_sublayer: int, context: Context, run: Callable[..., Tensor]
    ) -> None:
        self._module, self._first, self._context, self._run = module, first_sublayer, context, run
        self._calls = 0

    def __call__(self, x: Tensor) -> Tensor:
        return self._call(self._module, x)

    @property
    def sublayers(self) -> list[BoundSublayer]:
        return [
            BoundSublayer(self, each.active, index) for index, each in enumerate(self._module, self._first)
        ]

    def _call(self, module: nn.Module, x: Tensor, *options: bool) -> Tensor:
        if self._context.cache is not None:
            self._context.cache.call = self._calls
        self._calls += 1
        return self._run(module, x, self._context, *options)


class Connection(nn.Module):
    """The rule for what each layer reads. By default a layer runs once, and reads the one below it."""

    residual_scale = 1.0  # on the skip path of every post-norm sublayer
    init_gain = 1.0  # on every branch's value weights, at initialisation
    prunable = False  # whether layers can be removed after training
    growable = False  # whether layers can be added during training
    takes_ode_steps = False  # whether it obeys --encoder-ode
    calls = 1  # how often `step` runs each layer; an extension's calls are measured

    def __init__(self, config: StackConfig) -> None:
        super().__init__()
        self.depth = len(config.layers)
        if config.ode != "none" and not self.takes_ode_steps:
            raise UserError(
                f"--{config.side}-ode needs --{config.side}-connection residual or dlcl; change or drop one"
            )

    def begin(self) -> Reader:
        """Return the reader for one forward pass. Keep the state of the pass in it, never on the module."""
        return lambda y: y

    def step(self, layer: BoundLayer, x: Tensor, reader: Any) -> Tensor:
        """Compute a layer's output. This may call `layer` more than once, or call `layer.sublayers` one by one."""
        return layer(x)

    def inherit(self, other: "Connection") -> None:
        """Copy what `other`, of the same kind but another depth, has learned for the layers that both have."""

    def keep_layers(self, indices: Sequence[int]) -> None:
        """Adapt to a stack that is pruned to these layers."""

    def mixing_weights(self) -> Tensor | None:
        """Return [rows, L + 1, n]: the weight of each of y_0 ... y_L in each mixture, for `inspect`."""
        return None
