"""Classification of a tool's exception: may its request have reached a server?

Exceptions are matched by class name, because their libraries are not dependencies. The names cover
the standard library, anyio, trio, httpx, requests, urllib3, aiohttp, botocore, gRPC, database
drivers and the SDKs that wrap them.
"""

import errno
import re
from collections.abc import Iterator
from contextlib import suppress
from traceback import walk_tb
from typing import Literal

_NEVER_CONNECTED = re.compile(
    r"^(Connect(Error|Timeout(Error)?)|ConnectionTimeout(Error)?|ConnectionRefusedError|gaierror)$"
    r"|NewConnection|NameResolution|ClientConnector|PoolTimeout|EndpointConnection|SMTPConnect"
    r"|ProxyConnection|CertVerification|ServerSelectionTimeout"
)
_RESPONSE_LOST = re.compile(
    r"(Read|Write)Timeout|^(Read|Write)Error$|RemoteProtocol|Disconnected|IncompleteRead"
    r"|ChunkedEncoding|ClientPayload|ConnectionClosed|SocketTimeout|ConnectionDoesNotExist"
)
_NETWORK_ERROR = re.compile(
    r"Timeout|TimedOut|TooSlow|DeadlineExceeded|Connection(Error|Failure|Lost|Reset)|NetworkError"
    r"|BrokenResource|EndOfStream|SSLEOF|ProtocolError|ClientOSError|BadStatusLine|AutoReconnect"
)
_SYSTEM_MODULES = ("builtins", "socket", "ssl")
_UNREACHABLE_ERRNOS = (errno.EHOSTUNREACH, errno.ENETUNREACH, errno.EADDRNOTAVAIL)
_CONNECT_FUNCTIONS = ("create_connection", "_connect", "do_handshake")
_GATEWAY_STATUSES = (502, 504, 524)  # a proxy timed out or lost its upstream connection
_GRPC_CODES = ("DEADLINE_EXCEEDED", "UNAVAILABLE")
_MYSQL_LOST_CONNECTION_CODES = (2006, 2013)

type _Classification = Literal["never_connected", "response_lost", "network_error", "other"]


def has_unknown_outcome(error: BaseException, outer_error: BaseException | None) -> bool:
    """Return whether the cause chain has a timeout or lost connection after a connection was made.

    A chain can span several requests, each ending in an operating system error. Within one request,
    a generic network error is explained by a failure to connect. The chain ends at `outer_error`,
    which the caller of `run_node` was handling when the tool started.
    """
    request: set[_Classification] = set()
    for link in _iter_cause_chain(error, {id(outer_error)}):
        if link is not None:
            request.add(_classify_error(link))
        if link is None or _is_root_system_error(link):
            is_explained = "never_connected" in request
            if "response_lost" in request or ("network_error" in request and not is_explained):
                return True
            request = set()
    return False


def _is_root_system_error(error: BaseException) -> bool:
    """One that was raised explicitly from another `OSError` belongs to the same request."""
    is_system_error = isinstance(error, OSError) and type(error).__module__ in _SYSTEM_MODULES
    return is_system_error and not isinstance(error.__cause__, OSError)


def _iter_cause_chain(
    error: BaseException | None, visited: set[int]
) -> Iterator[BaseException | None]:
    """Yield the causes and contexts, even suppressed ones, and `None` at the end of each chain."""
    while error is not None and id(error) not in visited:
        visited.add(id(error))
        yield error
        if isinstance(error, BaseExceptionGroup):
            for member in error.exceptions:
                yield from _iter_cause_chain(member, visited)
        if error.__cause__ is not None and error.__context__ not in (None, error.__cause__):
            yield from _iter_cause_chain(error.__cause__, visited)
            error = error.__context__
        else:
            error = error.__cause__ or error.__context__
    yield None


def _classify_error(error: BaseException) -> _Classification:
    names = [cls.__name__ for cls in type(error).__mro__]
    if any(map(_NEVER_CONNECTED.search, names)) or (
        isinstance(error, OSError)
        and (error.errno in _UNREACHABLE_ERRNOS or _is_from_connect(error))
    ):
        return "never_connected"
    with suppress(Exception):  # the attributes are foreign code
        if any(map(_RESPONSE_LOST.search, names)) or _has_lost_response_code(error, names):
            return "response_lost"
    return "network_error" if any(map(_NETWORK_ERROR.search, names)) else "other"


def _is_from_connect(error: OSError) -> bool:
    """A socket raises the same `TimeoutError` while it connects and while it reads."""
    frames = [frame for frame, _ in walk_tb(error.__traceback__)]
    return bool(frames) and frames[-1].f_code.co_name in _CONNECT_FUNCTIONS


def _has_lost_response_code(error: BaseException, names: list[str]) -> bool:
    """Cover the libraries that use one exception class for many causes."""
    if "RpcError" in names:
        code, details = error.code().name, error.details() or ""  # type: ignore[attr-defined]
        return code in _GRPC_CODES and "failed to connect" not in details
    if "OperationalError" in names:
        library = type(error).__module__.partition(".")[0]
        if library.startswith("psycopg"):
            state = getattr(error, "sqlstate", None) or getattr(error, "pgcode", None) or "08"
            # libpq gives no code for a failure to connect, so only its message identifies one.
            is_connecting = re.match(
                "connection (failed|to server|is bad)|failed to resolve", str(error)
            )
            return state.startswith(("08", "57P")) and not is_connecting
        return bool(error.args) and error.args[0] in _MYSQL_LOST_CONNECTION_CODES
    if "MaxRetryError" in names:  # urllib3 keeps the last status only in the message
        return any(f"too many {status} error" in str(error) for status in _GATEWAY_STATUSES)
    if isinstance(response := getattr(error, "response", None), dict):  # botocore
        return response["ResponseMetadata"]["HTTPStatusCode"] in _GATEWAY_STATUSES
    holders = (error, response)
    statuses = [getattr(h, name, None) for h in holders for name in ("status", "status_code")]
    return any(status in _GATEWAY_STATUSES for status in statuses)
