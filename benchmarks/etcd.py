"""etcd, through its own gRPC API.

A watcher is a raw socket, as the service's waiters are, since one process cannot drive 9,216 gRPC channels.
So the few bytes of HTTP/2 and protobuf that it sends are written out here.
"""

import struct
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import grpc

from .peers import program
from .processes import Running, free_port, running

_DATA, _HEADERS, _SETTINGS = 0, 1, 4
_END_HEADERS = 4


@contextmanager
def server(most_keys: int) -> Iterator[Running]:
    """Its data is in memory, so that no write waits for a disk."""
    port = free_port()
    client, peer = f"http://127.0.0.1:{port}", f"http://127.0.0.1:{free_port()}"
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        flags = {
            "data-dir": folder,
            "listen-client-urls": client,
            "advertise-client-urls": client,
            "listen-peer-urls": peer,
            "initial-advertise-peer-urls": peer,
            "initial-cluster": f"default={peer}",
            "max-txn-ops": most_keys,
            "max-request-bytes": 2**25,
        }
        with running([program("etcd"), *(f"--{k}={v}" for k, v in flags.items())], port, "/health") as etcd:
            yield etcd


def watch(key: bytes) -> bytes:
    """All that a new connection sends to watch a key."""
    fields = {
        b":method": b"POST",
        b":scheme": b"http",
        b":path": b"/etcdserverpb.Watch/Watch",
        b":authority": b"bench",
        b"content-type": b"application/grpc",
        b"te": b"trailers",
    }
    headers = b"".join(b"\0%c%s%c%s" % (len(name), name, len(value), value) for name, value in fields.items())
    message = _field(1, _field(1, key))  # WatchRequest.create_request.key
    return (
        b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
        + _frame(_SETTINGS, 0, 0, b"")
        + _frame(_HEADERS, _END_HEADERS, 1, headers)
        + _frame(_DATA, 0, 1, struct.pack(">BI", 0, len(message)) + message)
    )


def has_message(frames: bytes) -> bool:
    """Whether a whole DATA frame has come."""
    while len(frames) >= 9 and len(frames) >= (end := 9 + int.from_bytes(frames[:3])):
        if frames[3] == _DATA:
            return True
        frames = frames[end:]
    return False


def putter(etcd: Running, keys: Sequence[bytes], value: bytes) -> Callable[[], None]:
    # TxnRequest.success[].request_put
    puts = (_field(2, _field(2, _field(1, key) + _field(2, value))) for key in keys)
    return partial(_call, etcd, "Txn", b"".join(puts))


def delete(etcd: Running, start: bytes, end: bytes) -> None:
    _call(etcd, "DeleteRange", _field(1, start) + _field(2, end))


def _call(etcd: Running, method: str, message: bytes) -> None:
    with grpc.insecure_channel(f"127.0.0.1:{etcd.port}", [("grpc.enable_http_proxy", 0)]) as channel:
        channel.unary_unary(f"/etcdserverpb.KV/{method}")(message, timeout=60)


def _frame(kind: int, flags: int, stream: int, payload: bytes) -> bytes:
    return len(payload).to_bytes(3) + struct.pack(">BBI", kind, flags, stream) + payload


def _field(number: int, data: bytes) -> bytes:
    """A length-delimited protobuf field of under 16 KiB."""
    high, low = divmod(len(data), 128)
    return bytes([number << 3 | 2, *((low | 128, high) if high else (low,))]) + data
