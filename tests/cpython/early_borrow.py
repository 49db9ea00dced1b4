"""Has each TCP connection borrowed before a test uses it, which most are too short for.

Pairing takes a step at each receive. So a new connection is peeked at for a while, which moves no byte.
"""

import _socket
import contextlib
import ctypes
import socket
import time
import weakref
from collections.abc import Callable

ROUNDS = 24
PAUSE_SECONDS = 0.0003
ESTABLISHED = b"\x01"

libc = ctypes.CDLL(None)
connecting: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def is_established(end: socket.socket) -> bool:
    with contextlib.suppress(OSError):
        return end.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 1) == ESTABLISHED
    return False


def peek(end: socket.socket) -> None:
    # The socket's own method would wait out its timeout.
    byte = ctypes.create_string_buffer(1)
    libc.recv(end.fileno(), byte, 1, socket.MSG_PEEK | socket.MSG_DONTWAIT)


def keep_peeking(*ends: socket.socket, sleep: Callable[[float], None] = time.sleep) -> None:
    for _ in range(ROUNDS):
        if not all(map(is_established, ends)):
            return
        for end in ends:
            peek(end)
        sleep(PAUSE_SECONDS)


def install() -> None:
    accept = socket.socket.accept

    def connect_and_peek(end: socket.socket, address: tuple[str, int]) -> None:
        connecting.add(end)
        _socket.socket.connect(end, address)
        keep_peeking(end)

    def accept_and_peek(listener: socket.socket) -> tuple[socket.socket, object]:
        end, address = accept(listener)
        # The thread that has connected may be this one.
        near = [it for it in list(connecting) if is_established(it) and it.getsockname() == address]
        keep_peeking(end, *near)
        return end, address

    for name, method in ("connect", connect_and_peek), ("accept", accept_and_peek):
        setattr(socket.socket, name, method)
