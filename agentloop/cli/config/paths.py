"""Resolution of the directories that settings contain."""

from os.path import expanduser, realpath
from pathlib import Path


def resolve_directory(directory: str, base: Path = Path()) -> str:
    """Return an absolute path, so that a resume does not depend on the working directory."""
    return realpath(base / expanduser(directory))
