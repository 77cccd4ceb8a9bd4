"""The threads of one model, which translate waiting requests in batches.

Requests of similar size share a batch. A slow batch pauses between two decoding steps to let much shorter requests
through, and stops when its clients have hung up.
"""

import math
import queue
import threading
import time
import timeit
from concurrent.futures import CancelledError, Future
from typing import Any, NamedTuple

import numpy as np

from fairseq_ext.decoding.lines import LineTranslator
from fairseq_ext.decoding.translation import Translation
from fairseq_ext.utils.defaults import EOS, UNK, Decoding

MOST_LINES, MOST_BYTES = 256, 32_000  # A batch that has reached either takes no further request.
SHORT_BYTES = 400  # Requests up to this size all share a batch.
RATIO = 4  # A request is much shorter than one of this many times its size.
TURN_SECONDS = 0.5  # A batch runs for this long between two pauses.
_QUIET_SECONDS = 0.002  # The clients that the last batch answered are usually back by then.
Answer = list[list[Translation]]


class _Request(NamedTuple):
    lines: list[str]
    options: dict[str, Any]
    size: float  # its bytes, which bound its tokens, scaled up for a wide beam
    future: Future[Answer]

    def suits(self, other: "_Request") -> bool:
        """Tell whether the two may share a batch."""
        shorter, longer = sorted((self.size, other.size))
        return self.options == other.options and longer <= max(RATIO * shorter, SHORT_BYTES)


def tokens_a_turn(translator: LineTranslator) -> int:
    """Measure how many source tokens the model encodes in one turn, up to the usual batch."""
    source, target = np.full((8, 16), UNK), np.full((8, 1), EOS)
    seconds = min(timeit.repeat(lambda: translator.engine.score(source, target), repeat=2, number=1))
    return min(math.ceil(source.size * TURN_SECONDS / seconds), Decoding.max_tokens)


class Batcher:
    """The encoder cannot pause, so a long request is searched in parts of `max_tokens` source tokens."""

    def __init__(
        self,
        translator: LineTranslator,
        options: dict[str, Any],
        most_waiting: int,
        max_tokens: int = Decoding.max_tokens,
        threads: int = 1,
    ) -> None:
        self.max_tokens = max_tokens
        self.translator, self.options, self.most_waiting = translator, options, most_waiting
        self.waiting: list[_Request] = []
        self.changed, self.closed = threading.Condition(), False
        self.running = self.crowd = 0  # requests: those in a batch, and all there were when one last ended
        self.threads = [threading.Thread(target=self._work, daemon=True) for _ in range(threads)]
        for thread in self.threads:
            thread.start()

    def submit(self, lines: list[str], nbest: int = 1, **options: Any) -> Future[Answer]:
        """Queue a request, or raise queue.Full. Cancelling the future stops the work at any time."""
        options = self.options | options | {"nbest": nbest}
        if options.get("beam", nbest) < nbest:
            options["beam"] = nbest
        size = (1 + sum(len(line.encode()) for line in lines)) * max(nbest / Decoding.beam, 1)
        if size > RATIO * SHORT_BYTES:
            options.setdefault("max_tokens", self.max_tokens)
        request = _Request(lines, options, size, Future())
        with self.changed:
            if len(self.waiting) >= self.most_waiting:
                self.waiting = [each for each in self.waiting if not each.future.cancelled()]
            if len(self.waiting) >= self.most_waiting:
                raise queue.Full
            self.waiting.append(request)
            self.changed.notify()
        return request.future

    def close(self) -> None:
        """Return when all that was submitted has been answered."""
        with self.changed:
            self.closed = True
            self.changed.notify_all()
        for thread in self.threads:
            thread.join()

    def _work(self) -> None:
        while True:
            with self.changed:
                self.changed.wait_for(lambda: self.waiting or self.closed)
                if not self.waiting:
                    return
                # Wait briefly for a thread's share of the requests that there lately were. A lone client never waits.
                expected = self.crowd // len(self.threads)
                while 0 < len(self.waiting) < expected and self.changed.wait(_QUIET_SECONDS):
                    pass
                if not self.waiting:  # Another thread took them.
                    continue
                share = max(self.crowd, self.running + len(self.waiting)) / len(self.threads)
                batch = self._take(self.waiting[0], math.inf, share)
                self.running += len(batch)
                self.changed.notify()  # Another thread may take the rest.
            self._answer(batch)
            with self.changed:
                self.crowd, self.running = self.running + len(self.waiting), self.running - len(batch)

    def _take(self, first: _Request, largest: float, most: float = math.inf) -> list[_Request]:
        """Take `first` off the queue, with the requests up to size `largest` that suit it. It needs the lock."""
        batch, left, lines, size = [first], [], len(first.lines), first.size
        for request in (each for each in self.waiting if each is not first):
            has_room = len(batch) < most and lines < MOST_LINES and size < MOST_BYTES
            if has_room and request.size <= largest and request.suits(first):
                batch.append(request)
                lines, size = lines + len(request.lines), size + request.size
            else:
                left.append(request)
        self.waiting = left
        return batch

    def _let_through(self, largest: float) -> None:
        """Answer one batch of the shortest waiting requests, if they are within size `largest`."""
        with self.changed:
            short = [each for each in self.waiting if each.size <= largest and not each.future.cancelled()]
            batch = self._take(min(short, key=lambda each: each.size), largest) if short else []
        self._answer(batch)

    def _search(self, batch: list[_Request]) -> Answer:
        """Translate a batch. It raises CancelledError once most of the work is for clients that have gone."""
        sizes, resumed = [request.size for request in batch], time.monotonic()

        def between_steps() -> None:
            nonlocal resumed
            if time.monotonic() - resumed >= TURN_SECONDS:
                if 2 * sum(request.size for request in batch if request.future.cancelled()) >= sum(sizes):
                    raise CancelledError
                self._let_through(max(sizes) / RATIO)
                resumed = time.monotonic()

        lines = [line for request in batch for line in request.lines]
        # A lone request may use all cores. In a crowd, each of our threads has its batch.
        options = batch[0].options | {"one_thread": len(batch) > 1 and len(self.threads) > 1}
        return self.translator.search(lines, on_step=between_steps, warn=False, **options)

    def _answer(self, batch: list[_Request]) -> None:
        if not (batch := [request for request in batch if not request.future.cancelled()]):
            return
        try:
            found = iter(self._search(batch))
        except CancelledError:
            self._answer(batch)
        except BaseException as error:  # A Rust library's panic is no Exception, and must not end the thread.
            if len(batch) > 1:  # Only the request at fault fails.
                for request in batch:
                    self._answer([request])
            elif batch[0].future.set_running_or_notify_cancel():
                batch[0].future.set_exception(error if isinstance(error, Exception) else RuntimeError(error))
        else:
            for request in batch:
                answer = [next(found) for _ in request.lines]
                if request.future.set_running_or_notify_cancel():
                    request.future.set_result(answer)
