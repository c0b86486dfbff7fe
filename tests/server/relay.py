"""A TCP relay on loopback, standing for whatever lies between a client and a server."""

import socket
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass

_PING = bytes([0, 0, 8, 6, 0, 0, 0, 0, 0])


@dataclass
class Link:
    """One connection. While it `is_silent` it stays open and passes nothing on, as when a NAT has forgotten it."""

    sent: bytes = b""
    is_silent: bool = False
    has_ended: bool = False

    @property
    def pings(self):
        """How many HTTP/2 pings the client has sent."""
        return self.sent.count(_PING)


class Relay:
    def __init__(self, listener, target):
        self.address, self.links, self.sockets = f"127.0.0.1:{listener.getsockname()[1]}", [], [listener]
        threading.Thread(target=self._accept, args=(listener, target), daemon=True).start()

    def _accept(self, listener, target):
        with suppress(OSError):
            while True:
                near, far = listener.accept()[0], socket.create_connection(target.split(":"))
                self.sockets += near, far
                self.links.append(link := Link())
                for ends in ((near, far, True), (far, near, False)):
                    threading.Thread(target=self._pass_on, args=(link, *ends), daemon=True).start()

    def _pass_on(self, link, source, sink, is_from_client):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                link.sent += data * is_from_client
                if not link.is_silent:
                    sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)
        link.has_ended = True


@contextmanager
def relay(target):
    made = Relay(socket.create_server(("127.0.0.1", 0)), target)
    try:
        yield made
    finally:
        for each in made.sockets:
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()
