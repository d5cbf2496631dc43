import subprocess
import sys
from pathlib import Path

from tests.tools.support import create_files, run_git

EXAMPLE = Path(__file__).parents[2] / "docs" / "examples" / "repository_review.py"


def test_example_reviews_repository_with_two_children(tmp_path):
    files = {"app.py": "x = 1\n# TODO: \x1b[2Jtidy\n", ".gitignore": "out", "out/a": "TODO: built"}
    create_files(tmp_path, files)
    run_git(tmp_path, "init")
    run_git(tmp_path, "add", ".")
    run_git(tmp_path, "commit", "-m", "Start the app")
    output = subprocess.check_output([sys.executable, "-W", "error", EXAMPLE, tmp_path], text=True)
    assert "historian: completed (git_log ok)\ninspector: completed (search_files ok)" in output
    assert run_git(tmp_path, "log", "--format=%h %s") in output
    assert output.endswith("Loose ends\napp.py:2:# TODO: [2Jtidy\n")
    assert run_git(tmp_path, "status", "--porcelain") == ""
