"""`--help`."""

import re
import subprocess
import sys


def test_help_groups_flags_under_headings(cli):
    assert re.search(r"(?s)Model:.*--base-url.*Limits.*--usd.*Tools.*--mcp", cli("run -h").stdout)


def test_help_does_not_import_slow_dependencies():
    code = (
        "import sys, agentloop\n"
        "assert 'click' not in sys.modules\n"
        "from agentloop.cli import main\n"
        "main(['run', '--help'], standalone_mode=False)\n"
        "assert not {'rich', 'jinja2', 'httpx', 'pydantic', 'sqlite3'} & set(sys.modules)"
    )
    assert b"--model-calls" in subprocess.check_output([sys.executable, "-c", code])
