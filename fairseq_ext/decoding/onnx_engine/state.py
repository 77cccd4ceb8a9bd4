"""The arrays that pass from one run of a graph to the next: the decoder's cache, and the encoder's output."""

from collections.abc import Mapping, Sequence

import numpy as np

_STEPS, _LEAST_BYTES = 4, 100_000  # between two compactions, and in a sentence's cache for one to pay


class State:
    """Named arrays with a row for each sentence.

    `pasts` gives the initial shape of each part of the cache. An axis that starts empty gains a slot for each
    hypothesis of each step. The first part is the mask [B, W, slots], which is 0 at a hypothesis's ancestors.
    """

    def __init__(self, arrays: dict[str, np.ndarray], pasts: Mapping[str, Sequence[int]], batch: int) -> None:
        self.arrays = arrays | {name: np.zeros((batch, *shape), np.float32) for name, shape in pasts.items()}
        self.pasts = pasts
        self.slots: list[int] = []  # how many are from each step
        self.compacted = 0  # the step at which that was last done

    def keep_rows(self, order: np.ndarray) -> None:
        """Make row b of each array its former row order[b]. Only the rows that move are copied."""
        moved = np.flatnonzero(order != np.arange(len(order)))
        origins = order[moved]
        for name, array in self.arrays.items():
            if len(moved):
                array[moved] = array[origins]
            self.arrays[name] = array[: len(order)]

    def compact(self, parents: np.ndarray) -> None:
        """Now and then, drop the slots that no heir of `parents` [B, W] reads. Beams converge, so most go.

        All sentences keep equally many of each step's slots, since they share the slots' positions.
        """
        size = sum(self.arrays[name][0].nbytes for name in self.pasts)
        if len(self.slots) < self.compacted + _STEPS or size < _LEAST_BYTES or parents.shape[1] == 1:
            return
        mask = self.arrays[next(iter(self.pasts))]
        read = (mask[np.arange(len(parents))[:, None], parents] == 0).any(1)  # [B, slots]
        starts, steps = np.cumsum([0, *self.slots[:-1]]), np.repeat(np.arange(len(self.slots)), self.slots)
        needed = np.add.reduceat(read, starts, axis=1, dtype=int).max(0)
        # Within a step, the slots that are read come first.
        order = np.argsort(2 * steps + ~read, kind="stable")
        kept = order[:, np.arange(len(steps)) - starts[steps] < needed[steps]]
        for name, shape in self.pasts.items():
            if 0 in shape:
                past, axis = self.arrays[name], shape.index(0)
                fewer = np.empty_like(
                    past, shape=(*past.shape[: axis + 1], kept.shape[1], *shape[axis + 1 :])
                )
                for old, new, slots in zip(past, fewer, kept, strict=True):
                    old.take(slots, axis, new, "clip")
                self.arrays[name] = fewer
        self.slots, self.compacted = needed.tolist(), len(self.slots)
