"""How ranks exchange gradients and shares of an update: by torch.distributed, or on one CPU through shared memory."""

import contextlib
import os
import pickle
import socket
import sys
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Client, Listener
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, distributed

from fairseq_ext.checkpoints.history import RankEnded

_ALIGNMENT = 64  # bytes


class Exchange:
    """The exchange of any group of ranks."""

    def __init__(self, group: Any) -> None:
        self.group, self.rank, self.ranks = (
            group,
            distributed.get_rank(group),
            distributed.get_world_size(group),
        )

    @contextlib.contextmanager
    def gathering(self, like: Sequence[Tensor], dtype: torch.dtype) -> Iterator[list[Tensor]]:
        """Give tensors in these shapes. Each must be filled by one rank, and all ranks can read them afterwards."""
        flat = like[0].new_zeros(sum(each.numel() for each in like), dtype=dtype)
        yield _views(flat, like)
        distributed.all_reduce(flat, group=self.group)


class SharedMemory(Exchange):
    """The exchange of CPU ranks on one Linux machine.

    Each call of gloo waits milliseconds for its threads to get a core, which training keeps busy. Here tensors go
    through shared memory, and short messages through the first rank's sockets.
    """

    def __init__(self, group: Any) -> None:
        super().__init__(group)
        self._memory: dict[str, Tensor] = {}
        key = os.urandom(32)
        with contextlib.nullcontext() if self.rank else Listener(backlog=self.ranks, authkey=key) as listener:
            offers: list[Any] = [None] * self.ranks
            distributed.all_gather_object(offers, listener and (listener.address, key), group)
            if listener:
                self._peers = [listener.accept() for _ in offers[1:]]
            else:
                self._peers = [Client(offers[0][0], authkey=offers[0][1])]

    def collect(self, value: Any = None) -> list[Any]:
        """Wait for all ranks, and return their values in the order of the ranks."""
        try:
            if self.rank:
                self._peers[0].send_bytes(pickle.dumps((self.rank, value)))
                return pickle.loads(self._peers[0].recv_bytes())
            by_rank = {0: value} | dict(pickle.loads(peer.recv_bytes()) for peer in self._peers)
            values = [by_rank[rank] for rank in range(self.ranks)]
            for peer in self._peers:
                peer.send_bytes(pickle.dumps(values))
            return values
        except (EOFError, ConnectionError):
            raise RankEnded("another rank has ended") from None

    @staticmethod
    def available(group: Any) -> bool:
        """Tell whether all ranks are processes that can see each other. They must call this together."""
        if sys.platform != "linux":
            return False
        homes: list[Any] = [None] * distributed.get_world_size(group)
        distributed.all_gather_object(
            homes, (socket.gethostname(), Path("/proc/self/ns/pid").readlink()), group
        )
        return len(set(homes)) == 1

    def _rows(self, use: str, rows: int, like: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        """Return shared memory [rows, elements], with room in each row for tensors in these shapes."""
        row = sum(each.numel() for each in like) * dtype.itemsize
        row += -row % _ALIGNMENT
        if len(self._memory.get(use, ())) < rows * row:
            # Unlike /dev/shm, an anonymous file has no small quota in a container, and cannot outlive the ranks.
            with os.fdopen(os.memfd_create("fairseq-ext"), "rb") as file:
                paths = self.collect(f"/proc/{os.getpid()}/fd/{file.fileno()}")
                self._memory[use] = torch.from_file(paths[0], shared=True, size=rows * row, dtype=torch.uint8)
                self.collect()
        return self._memory[use][: rows * row].view(dtype).view(rows, -1)

    @contextlib.contextmanager
    def gathering(self, like: Sequence[Tensor], dtype: torch.dtype) -> Iterator[list[Tensor]]:
        yield _views(self._rows("gathering", 1, like, dtype)[0], like)
        self.collect()

    @torch.no_grad()
    def average_gradients(self, model: torch.nn.Module) -> None:
        """Each rank writes its gradients into a row, and then averages its own share of the columns.

        The trainer exchanges its statistics just before, so no rank is still reading the last update's rows.
        """
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        for weight in weights:
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
        grads: list[Any] = [weight.grad for weight in weights]
        rows = self._rows("gradients", self.ranks, grads, torch.float32)
        torch._foreach_copy_(_views(rows[self.rank], grads), grads)
        self.collect()
        mean, *others = rows.tensor_split(self.ranks, dim=1)[self.rank]
        for count, other in enumerate(others, 2):
            mean.lerp_(other, 1 / count)
        self.collect()
        torch._foreach_copy_(grads, _views(rows[0], grads))


def _views(flat: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    sizes = [each.numel() for each in like]
    return [part.view(each.shape) for part, each in zip(flat[: sum(sizes)].split(sizes), like, strict=True)]
