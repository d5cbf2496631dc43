import subprocess
import sys


def test_package_import_does_not_load_httpx_or_mcp():
    code = "import sys, agentloop.tools; print({'httpx', 'mcp'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
