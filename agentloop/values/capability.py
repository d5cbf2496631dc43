"""What a node and all its descendants may do."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

from agentloop.errors import MisuseError
from agentloop.util.globs import matches_any_glob
from agentloop.util.validation import check_strings


@dataclass(frozen=True, slots=True, kw_only=True)
class Capability:
    """A limit on tools, paths, hosts and time. `None` is no limit, and `a & b` only narrows."""

    read_only: bool = False
    tools: Sequence[str] | None = None
    """Globs of tool names."""
    paths: Sequence[str | Path] | None = None
    """Directories or files. They match by whole segment, after symbolic links are resolved."""
    hosts: Sequence[str] | None = None
    """Exact names, or `*.domain` for the hosts under a domain."""
    expires: datetime | None = None
    within: tuple[Capability, ...] = ()
    """The capabilities that this one was intersected with. Each must also allow an access."""

    def __post_init__(self) -> None:
        if self.tools is not None:
            object.__setattr__(self, "tools", check_strings("Capability(tools=)", self.tools))
        if self.hosts is not None:
            hosts = tuple(map(_normalize_host, check_strings("Capability(hosts=)", self.hosts)))
            if invalid := [h for h in hosts if not h or {"*", "/"} & set(h.removeprefix("*."))]:
                raise MisuseError(f"The host {invalid[0]!r} must be a name or *.domain, not a URL.")
            object.__setattr__(self, "hosts", hosts)
        if isinstance(self.paths, str | Path):
            raise MisuseError(f"Capability(paths=) must be a list of paths, not {self.paths!r}.")
        if self.paths is not None:
            object.__setattr__(self, "paths", tuple(map(os.path.realpath, self.paths)))
        if self.expires is not None and getattr(self.expires, "tzinfo", None) is None:
            raise MisuseError("Capability(expires=) must be a datetime with a time zone.")

    def __and__(self, other: Capability) -> Capability:
        if other is UNLIMITED or other == self:
            return self
        if self is UNLIMITED:
            return other
        # Globs have no closed intersection, so both operands are kept and checked.
        layers = (*self.get_layers(), *other.get_layers())
        unique_layers = dict.fromkeys(replace(c, within=()) if c.within else c for c in layers)
        first, *rest = unique_layers
        return replace(first, read_only=any(c.read_only for c in unique_layers), within=tuple(rest))

    def get_layers(self) -> list[Capability]:
        return [self, *(layer for inner in self.within for layer in inner.get_layers())]

    def is_expired(self, now: float) -> bool:
        return any(c.expires and c.expires.timestamp() <= now for c in self.get_layers())

    def lists_tool(self, name: str) -> bool:
        """Return whether this layer's `tools` match `name`. `within` is not consulted."""
        return self.tools is None or matches_any_glob(name, self.tools)

    def allows_path(self, path: str | Path) -> bool:
        limits = [layer.paths for layer in self.get_layers() if layer.paths is not None]
        if not limits:
            return True
        real_path = Path(os.path.realpath(path))
        if any(map(os.path.islink, (real_path, *real_path.parents))):
            return False  # realpath stops at a symlink loop and leaves the rest unresolved
        return all(any(real_path.is_relative_to(root) for root in roots) for roots in limits)

    def allows_host(self, host: str) -> bool:
        host = _normalize_host(host)
        return all(
            any(host == h or (h.startswith("*.") and host.endswith(h[1:])) for h in layer.hosts)
            for layer in self.get_layers()
            if layer.hosts is not None
        )


def _normalize_host(name: str) -> str:
    return name.lower().removesuffix(".")


UNLIMITED = Capability()
