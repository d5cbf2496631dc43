"""Isolation of a child process from the connections that it inherits from `os.fork`."""

import os
import socket
from contextlib import suppress
from typing import Any
from weakref import WeakSet

import httpx

_connections: WeakSet[Any] = WeakSet()
"""Sockets, and httpcore's network streams."""


def create_tracked_socket(address_info: tuple[Any, ...]) -> socket.socket:
    _connections.add(new_socket := socket.socket(*address_info[:3]))
    return new_socket


def track_response(response: httpx.Response) -> httpx.Response:
    if stream := response.extensions.get("network_stream"):
        _connections.add(stream)
    return response


def detach_connections() -> None:
    """Point the descriptor of each connection at the null device.

    The child then cannot read, shut down or unregister the parent's socket, and does not keep it
    open. The descriptor stays allocated, because its socket object closes it later.
    """
    for connection in list(_connections):
        with suppress(Exception), open(os.devnull, "rb") as null_device:  # It may be closed.
            is_socket = isinstance(connection, socket.socket)
            descriptor = (connection if is_socket else connection.get_extra_info("socket")).fileno()
            os.dup2(null_device.fileno(), descriptor, inheritable=False)
    _connections.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=detach_connections)
