"""Detection of the context window that a self-hosted server is running with."""

from contextlib import suppress
from weakref import WeakKeyDictionary

import anyio
from anyio.lowlevel import RunVar
from pydantic_core import to_json

from agentloop.provider import ProviderError
from agentloop.providers.presets import ContextWindowProbe
from agentloop.providers.protocols.target import Target
from agentloop.providers.transport.http import HttpClient

# An `anyio.Lock` belongs to one event loop, so each event loop has its own locks.
_LOCKS: RunVar[WeakKeyDictionary[ContextWindowDetector, anyio.Lock]]
_LOCKS = RunVar("context_window_probe_locks")


class ContextWindowDetector:
    """Caches the first successful probe. Concurrent callers in one event loop share a probe."""

    def __init__(self, probe: ContextWindowProbe, target: Target, http: HttpClient) -> None:
        self._probe, self._target, self._http = probe, target, http
        self._server_root = http.base_url.path.rstrip("/").removesuffix("/v1")
        self._context_window: int | None = None
        self._probe_count = 0

    async def detect_context_window(self) -> int | None:
        if self._context_window is None:
            initial_count = self._probe_count
            async with self._get_lock():
                if self._probe_count == initial_count:
                    if context_window := await self._fetch_context_window():
                        self._context_window = context_window
                    self._probe_count += 1
        return self._context_window

    def _get_lock(self) -> anyio.Lock:
        if (locks := _LOCKS.get(None)) is None:
            _LOCKS.set(locks := WeakKeyDictionary())
        return locks.setdefault(self, anyio.Lock())

    async def _fetch_context_window(self) -> int | None:
        if self._probe.load_path:
            await self._load_model(self._probe.load_path)
        url = self._http.build_url(self._server_root + self._probe.path)
        response_json = await self._http.fetch_json(url, None, {})
        try:
            return max(int(self._probe.parse_window(response_json, self._target.model)), 0)
        except LookupError, TypeError, ValueError, OverflowError:
            return None

    async def _load_model(self, path: str) -> None:
        """Load the model, which can take minutes that would otherwise delay the first reply."""
        http, target = self._http, self._target
        url = http.build_url(self._server_root + path)
        with (
            anyio.move_on_after(target.stall_timeout),
            suppress(ProviderError, *http.network_errors),
        ):
            async with http.open_response(
                url, to_json({"model": target.model}), {}, is_optional=True
            ) as body:
                await body.read_prefix()
