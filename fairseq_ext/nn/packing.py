"""Sentences end to end, without padding: [1, N, d] in the place of [B, T, d].

Projections and norms then meet only real tokens, in a few round shapes. For attention alone the tokens are gathered
into rows [R, L] that hold several whole sentences each, and a mask keeps the sentences apart.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fairseq_ext.nn.ops.softmax import LANES
from fairseq_ext.utils.defaults import PAD

# A row's length is a multiple of this, as torch's softmax is slow on a partly filled register.
# AVX-512 holds 32 values in bfloat16. With AVX2, shorter rows are faster, since attention is quadratic.
_ROW_STEP = 8 if LANES == 8 else 32
_LEAST_STEP = 16


def _step(count: int, sizes: int, least: int = 1) -> int:
    """Return the step that leaves so many `sizes` between two powers of two. oneDNN keeps a kernel for each shape."""
    return max((1 << count.bit_length()) // (2 * sizes), least)


class Places(NamedTuple):
    """Where the sentences of one side stand in the rows."""

    starts: np.ndarray  # [sentences], row * length + column
    rows: int
    length: int


def _fill_rows(*sides: np.ndarray) -> list[Places]:
    """Place sentences of these lengths in rows. A sentence has the same row on every side."""
    lengths = np.stack(sides, axis=1)  # [sentences, sides]
    room = -(-lengths.max(0) // _ROW_STEP) * _ROW_STEP
    short = (room == _ROW_STEP).all()
    if short and np.median(lengths.max(1)) > _ROW_STEP / 2:
        room *= 2  # Most rows would hold one sentence, and be half empty.
    order = np.argsort((lengths / room).max(1), kind="stable").tolist()
    sources, targets = lengths[:, 0].tolist(), lengths[:, -1].tolist()
    source_room, target_room = int(room[0]), int(room[-1])
    found, row, shortest, longest = [(0, 0, 0)] * len(order), 0, 0, len(order) - 1
    source = target = 0
    while shortest <= longest:  # A row takes the longest sentences that are left, and then the shortest.
        for end in longest, shortest:
            each = order[end]
            if source + sources[each] <= source_room and target + targets[each] <= target_room:
                found[each] = row, source, target
                source, target = source + sources[each], target + targets[each]
                shortest, longest = (shortest, longest - 1) if end == longest else (shortest + 1, longest)
                break
        else:
            row, source, target = row + 1, 0, 0
    rows, *columns = np.array(found).T
    count = (
        row + 1 + -(row + 1) % _step(row + 1, 8 if short else 4)
    )  # Long sentences bring many lengths of row too.
    return [
        Places(rows * size + column, count, int(size)) for size, column in zip(room, columns, strict=False)
    ]


class _Gather(torch.autograd.Function):
    """Reorder the rows of a matrix. The gradient takes the opposite order, which is much faster than a sum."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, order: Tensor, back: Tensor) -> Tensor:
        ctx.back = back
        return x.index_select(0, order)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad.contiguous().index_select(0, ctx.back), None, None


def _turn_(x: Tensor, turns: Tensor) -> None:
    """Multiply the pairs of channels in x [..., L, c] by the unit complex numbers [L, c / 2]."""
    wide = x if x.dtype in (torch.float32, torch.float64) else x.float()
    torch.view_as_complex(wide.unflatten(-1, (-1, 2))).mul_(turns)
    x.copy_(wide)


class _ToRows(torch.autograd.Function):
    """`_Gather` into the parts [R, heads, L, c]. It rotates the first two in place, which saves several copies."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, packing: "Packing", turns: Tensor | None) -> tuple[Tensor, ...]:
        parts, heads, width = x.shape[2:]
        (there, ctx.back), ctx.turns, ctx.shape = packing.orders(parts, heads), turns, x.shape
        rows = x.reshape(-1, width).index_select(0, there).view(parts, packing.rows, heads, -1, width)
        if turns is not None:
            _turn_(rows[:2], turns)
        return rows.unbind()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        rows = torch.stack(grads)
        if ctx.turns is not None:
            _turn_(rows[:2], ctx.turns.conj_physical())
        return rows.reshape(-1, rows.size(-1)).index_select(0, ctx.back).view(ctx.shape), None, None


class Packing:
    """The layout of one side's tokens.

    The last sentence is a filler of one token. It stands in for every empty slot and for the tokens that round N up.
    No loss and no other sentence reads it, so its gradient is zero, and that makes `_Gather` exact.
    """

    def __init__(self, lengths: np.ndarray, places: Places, keys: np.ndarray, step: int) -> None:
        self.step = step
        self.lengths, self.rows, self.length = lengths, places.rows, places.length
        self.count = int(lengths.sum()) - 1  # of real tokens
        # N has room for the filler even in a batch that fills --max-tokens exactly.
        self.size = self.count + 1 + (_LEAST_STEP - self.count - 1) % step
        real = np.arange(self.count + 1)
        token = np.arange(self.size).clip(max=self.count)
        self.sentences = np.repeat(np.arange(len(lengths)), lengths)[token]  # [N]
        self.positions = token - (lengths.cumsum() - lengths)[self.sentences]  # [N], within the sentence
        self.keys = np.resize(keys, self.size)  # [N], a number for each token that decides its dropout
        self._slots = places.starts[self.sentences] + self.positions  # [N]
        self._tokens = np.full(places.rows * places.length, self.count)  # [R * L]
        self._tokens[self._slots[real]] = real
        self._made: dict[tuple[object, ...], Any] = {}

    def orders(self, parts: int, heads: int) -> tuple[Tensor, Tensor]:
        """Index the vectors in [N, parts, heads] by their order in [parts, R, heads, L], and the reverse."""
        if (key := ("orders", parts, heads)) not in self._made:
            part, head = np.arange(parts)[:, None], np.arange(heads)
            tokens = self._tokens.reshape(self.rows, 1, self.length)
            there = tokens * (parts * heads) + (part * heads + head)[:, None, :, None]
            row, column = np.divmod(self._slots[:, None, None], self.length)
            back = row * heads * self.length + column + (part * self.rows * heads + head) * self.length
            self._made[key] = torch.from_numpy(there.ravel()), torch.from_numpy(back.ravel())
        return self._made[key]

    def to_rows(self, x: Tensor, turns: Tensor | None = None) -> Sequence[Tensor]:
        """Split [1, N, parts, heads, c] into parts [R, heads, L, c]. `turns` are rotary positions for two of them."""
        return _ToRows.apply(x, self, turns)

    def to_tokens(self, rows: Tensor) -> Tensor:
        """[R, heads, L, c] -> [1, N, heads * c]"""
        there, back = self.orders(1, rows.size(1))
        return _Gather.apply(rows.reshape(-1, rows.size(3)), back, there).view(1, self.size, -1)

    @functools.cached_property
    def _owners(self) -> Tensor:
        """The sentence in each slot, [R, L]."""
        return torch.from_numpy(self.sentences[self._tokens].reshape(self.rows, -1).astype(np.int32))

    def bias(self, keys: "Packing", causal: bool, dtype: torch.dtype) -> Tensor:
        """Return the mask [R, 1, L, keys' L]. It is finite, since an empty slot may have no key to attend to."""
        hidden = self._owners.numpy()[:, None, :, None] != keys._owners.numpy()[:, None, None]
        if causal:
            hidden |= ~np.tri(self.length, dtype=bool)
        return torch.from_numpy(hidden.view(np.uint8)).to(dtype).mul_(torch.finfo(dtype).min / 2)

    def neighbours(self, x: Tensor, offset: int) -> Tensor:
        """Return the vectors `offset` tokens further on in x [1, N, d], and zeros beyond a sentence."""
        if (key := ("edges", offset)) not in self._made:
            places = self.positions + offset
            outside = (places < 0) | (places >= self.lengths[self.sentences])
            self._made[key] = torch.from_numpy(np.flatnonzero(outside))
        return x.roll(-offset, 1).index_fill_(1, self._made[key], 0)

    def convolved(self, convolve: Callable[[Tensor], Tensor], x: Tensor, gap: int) -> Tensor:
        """Apply a function of [R, L, d] to x [1, N, d], in rows with `gap` zero vectors after each sentence."""
        if (key := ("spaced", gap)) not in self._made:
            spaced = Packing(self.lengths, _fill_rows(self.lengths + gap)[0], self.keys, self.step)
            self._made[key] = spaced, torch.from_numpy(np.flatnonzero(spaced._tokens == self.count))
        spaced, empty = self._made[key]
        there, back = spaced.orders(1, 1)
        rows = _Gather.apply(x[0], there, back).index_fill_(0, empty, 0)
        return spaced.to_tokens(convolve(rows.view(spaced.rows, spaced.length, -1))[:, None])


class Packed:
    """Batches of sentence pairs as one pass.

    `places` numbers the batches, and so decides their dropout. N has up to `sizes` values between two powers of two.
    """

    def __init__(
        self, sources: Sequence[Tensor], targets: Sequence[Tensor], places: Sequence[int], sizes: int = 16
    ) -> None:
        self._real = [[batch.numpy() != PAD for batch in side] for side in (sources, targets)]
        counts = [[real.sum(1) for real in side] for side in self._real]
        lengths = [np.concatenate([*side, [1]]) for side in counts]
        keys = [
            np.concatenate(
                [(place << 32) + np.arange(each.sum()) for place, each in zip(places, side, strict=True)]
            )
            for side in counts
        ]
        # Steps under 64 save little work and cost many kernels, unless the pass is very short.
        larger = int(max(map(np.sum, lengths))) - _LEAST_STEP
        step = _step(larger, sizes, least=min(_step(larger, 8, _LEAST_STEP), 64))
        self.source, self.target = map(Packing, lengths, _fill_rows(*lengths), keys, [step] * 2)

    def source_tokens(self, batches: Sequence[Tensor]) -> Tensor:
        """Join the batches [B, S] to [1, N]."""
        return _joined(batches, self._real[0], self.source)

    def target_tokens(self, batches: Sequence[Tensor]) -> Tensor:
        """Join batches in the shape of the targets, [B, T], to [1, N]."""
        return _joined(batches, self._real[1], self.target)


def _joined(batches: Sequence[Tensor], real: Sequence[np.ndarray], packing: Packing) -> Tensor:
    tokens = [batch.numpy()[mask] for batch, mask in zip(batches, real, strict=True)]
    return torch.from_numpy(np.concatenate([*tokens, np.full(packing.size - packing.count, PAD)]))[None]
