"""What the coordinator and a collector need of a network. `sockets.py` implements both over ZeroMQ."""

from collections.abc import Callable, Iterator
from typing import Protocol

from hpcrl.comm.messages import Message


class ServerTransport(Protocol):
    """Talks to many peers, each known by some bytes. A message may be lost, and `send` never blocks."""

    address: str
    port: int

    def receive(self, timeout: float) -> Iterator[tuple[bytes, Message]]: ...

    def send(self, peer: bytes, message: Message) -> None: ...


class ClientTransport(Protocol):
    """Talks to a fixed list of servers, each known by its index."""

    def __len__(self) -> int: ...

    def receive(self, timeout: float) -> Iterator[tuple[int, Message]]: ...

    def send(self, server: int, message: Message) -> None: ...


class MemoryTransport:
    """A server whose peers are in the same thread. They append to `inbox`, and are called with answers."""

    address, port = "", 0

    def __init__(self) -> None:
        self.inbox: list[tuple[bytes, Message]] = []
        self.peers: dict[bytes, Callable[[Message], None]] = {}

    def receive(self, timeout: float) -> Iterator[tuple[bytes, Message]]:
        while self.inbox:
            yield self.inbox.pop(0)

    def send(self, peer: bytes, message: Message) -> None:
        self.peers[peer](message)
