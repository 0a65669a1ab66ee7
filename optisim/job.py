"""The connections between a job's processes, over which they wait for each other and learn that one is lost.

JAX cannot do this for us: its collectives time out on a slow process, and it aborts when one has died. So each process
keeps a socket open to process 0. The operating system closes it when a process dies and keeps it open while one is
busy, which tells lost from slow without a limit on how long any work may take.
"""

import json
import os
import secrets
import socket
import sys
import threading
import time
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, NoReturn

# A machine that has stopped answering is lost after a minute: 30 s of silence, then three probes 10 s apart.
KEEPALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPALIVE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3, "TCP_USER_TIMEOUT": 60_000}
_ending = threading.Lock()


def end_process(cause: str, *, after_s: float = 0) -> NoReturn:
    """Exit from any thread. An exception would not reach a main thread that waits inside JAX."""
    _ending.acquire()  # never released, so that only the first cause is printed
    try:
        with suppress(OSError, ValueError):
            sys.stdout.flush()
        print("error:", *cause.split(), file=sys.stderr, flush=True)
        time.sleep(after_s)
    finally:
        os._exit(1)


def deadline(seconds: float, cause: str) -> threading.Timer:
    """End this process after so long, unless the timer is cancelled."""
    timer = threading.Timer(seconds, end_process, [cause])
    timer.daemon = True
    timer.start()
    return timer


def is_loopback(address: str) -> bool:
    """Whether a HOST:PORT address can be reached only from this machine."""
    return address.startswith(("localhost:", "127.", "[::1]:"))


def listen(coordinator: str, port: int = 0) -> socket.socket:
    """A server for the coordinator's machine. It is open to other machines only if the coordinator is."""
    if is_loopback(coordinator):
        host = _host(coordinator)
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    both = socket.has_dualstack_ipv6()
    return socket.create_server(("", port), family=socket.AF_INET6 if both else socket.AF_INET, dualstack_ipv6=both)


def _host(address: str) -> str:
    return address.rpartition(":")[0].strip("[]")


class _Link:
    """One end of a connection that carries lines of JSON."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in KEEPALIVE.items():
            with suppress(AttributeError, OSError):  # each system has only some of them
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
        self.connection, self.lines = connection, connection.makefile("rb")
        self.inbox: SimpleQueue[Any] = SimpleQueue()
        self.left = threading.Event()
        self._sending = threading.Lock()

    def send(self, kind: str, value: Any = None) -> None:
        with self._sending, suppress(OSError):  # the thread that reads the link reports its loss
            self.connection.sendall(json.dumps([kind, value]).encode() + b"\n")

    def take(self) -> Any:
        """The next value from the other end, or None once it has left."""
        if (value := self.inbox.get()) is None:
            self.inbox.put(None)
        return value


class Job:
    """This process's connections to the others. If one is lost, this process ends with a message.

    `store` is the key-value store of `jax.distributed`, through which process 0 says where it listens.
    """

    def __init__(self, store: Any, coordinator: str, size: int, process_id: int, timeout_s: float) -> None:
        self.size, self.process_id = size, process_id
        self._over = threading.Event()
        self._links = self._connect(store, coordinator, timeout_s) if process_id else self._accept(store, coordinator)
        for partner, link in self._links.items():
            threading.Thread(target=self._watch, args=(partner, link), daemon=True).start()

    def gather(self, value: Any) -> list[Any]:
        """Every process's value, however long they take. None stands for a process that has left."""
        if self.process_id:
            self._links[0].send("value", value)
            return self._links[0].take() or [None] * self.size
        values = [value, *(self._links[partner].take() for partner in range(1, self.size))]
        self._tell_all("value", values)
        return values

    def leave(self) -> None:
        """Say that this process has no more to do, and wait for the rest: JAX aborts if they exit far apart."""
        self._tell_all("left")
        if self.process_id:
            self._over.wait()
            return
        for link in self._links.values():
            link.left.wait()
        self._over.set()
        self._tell_all("over")

    def _accept(self, store: Any, coordinator: str) -> dict[int, _Link]:
        links: dict[int, _Link] = {}
        token = secrets.token_hex()
        with listen(coordinator) as server:
            store.key_value_set("optisim/job", json.dumps([server.getsockname()[1], token]))
            while len(links) < self.size - 1:
                link = _Link(server.accept()[0])
                link.connection.settimeout(30)
                with suppress(OSError, ValueError, TypeError):  # a caller that is not of this job
                    given, partner = json.loads(link.lines.readline(1000))
                    if given == token:
                        link.connection.settimeout(None)
                        links[partner] = link
        return links

    def _connect(self, store: Any, coordinator: str, timeout_s: float) -> dict[int, _Link]:
        port, token = json.loads(store.blocking_key_value_get("optisim/job", int(1000 * timeout_s)))
        link = _Link(socket.create_connection((_host(coordinator), port), timeout=None))
        link.send(token, self.process_id)
        return {0: link}

    def _tell_all(self, kind: str, value: Any = None) -> None:
        for link in self._links.values():
            link.send(kind, value)

    def _watch(self, partner: int, link: _Link) -> None:
        lost = partner
        with suppress(OSError, ValueError):
            for kind, value in map(json.loads, link.lines):
                if kind == "value":
                    link.inbox.put(value)
                elif kind == "left":
                    link.inbox.put(None)
                    link.left.set()
                elif kind == "over":
                    self._over.set()
                elif kind == "lost":
                    lost = value
                    break
        if self._over.is_set():
            return
        if self.process_id == 0:
            self._tell_all("lost", lost)
        cause = f"process {lost} of {self.size} was lost: start the job again to go on (train needs --resume)"
        # Process 0 goes last, because JAX complains in any process that outlives it.
        end_process(cause, after_s=0 if self.process_id else 1)
