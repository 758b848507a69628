"""A link to some hosts that can go silent without closing, as when a laptop changes networks."""

import contextlib
import select
import socket
import threading

from tests.interop.cluster import free_ports


class Relay(contextlib.ExitStack):
    """Forwards `port` on each address to `target` there, for a `with` block."""

    def __init__(self, addresses, target):
        super().__init__()
        (self.port,) = free_ports(1)
        self._target = target
        self._listeners = [self.enter_context(socket.create_server((each, self.port))) for each in addresses]
        self._peers = {}
        self._closed = threading.Event()
        thread = threading.Thread(target=self._forward)
        thread.start()
        self.callback(thread.join)
        self.callback(self._closed.set)

    def go_silent(self):
        """Never again forward a byte of the connections that are open now. New ones work."""
        self._peers = {}

    def _forward(self):
        with contextlib.ExitStack() as opened:
            while not self._closed.is_set():
                peers = self._peers
                for ready in select.select([*self._listeners, *peers], [], [], 0.05)[0]:
                    if ready in self._listeners:
                        near = opened.enter_context(ready.accept()[0])
                        far = opened.enter_context(
                            socket.create_connection((near.getsockname()[0], self._target))
                        )
                        self._peers.update({near: far, far: near})
                    elif ready in peers and not _pass_on(ready, peers[ready]):
                        other = peers.pop(ready)
                        del peers[other]
                        ready.close()
                        other.close()


def _pass_on(source, destination):
    """Return whether the connection is still open."""
    with contextlib.suppress(OSError):
        destination.sendall(data := source.recv(65536))
        return bool(data)
    return False
