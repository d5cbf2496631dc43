"""Files that only their owner can read."""

import os
import stat
from pathlib import Path

_PRIVATE_MODE = 0o600


def write_private_file(path: Path, data: bytes) -> None:
    """Create or overwrite `path`, and its parent directories. A device or a pipe keeps its mode."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # Append mode keeps the content of an existing file whose mode cannot be changed.
    with open(path, "ab", opener=lambda name, flags: os.open(name, flags, _PRIVATE_MODE)) as file:
        if stat.S_ISREG(mode := os.fstat(file.fileno()).st_mode):
            if mode & (stat.S_IRWXG | stat.S_IRWXO):
                path.chmod(_PRIVATE_MODE)
            file.truncate(0)
        file.write(data)
