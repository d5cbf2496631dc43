import pytest

from agentloop.tools import file_tools
from tests.tools.support import create_files, index_by_name


@pytest.fixture
def root(tmp_path):
    create_files(tmp_path, {"project/a.txt": "one\ntwo\nthree\n", "project-2/secret.txt": "secret"})
    return tmp_path / "project"


@pytest.fixture
def files(root):
    return index_by_name(file_tools(root, write=True))
