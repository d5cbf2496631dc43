"""An MCP server whose tools simulate failures. Its arguments are the names of additional tools.

It writes its own process id and a child's to `pids`, and each message's method to `log`.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

READ_ONLY_TOOLS = ["environment", "hang_read_only", "crash_read_only"]
TOOL_NAMES = [*READ_ONLY_TOOLS, "echo", "reply", "reject", "hang", "block", "crash", *sys.argv[1:]]


def call_tool(name, arguments):
    if name == "block":
        time.sleep(60)
    if name == "wait_for_file":
        Path("waiting").touch()
        while not Path(arguments["path"]).exists():
            time.sleep(0.01)
    if name.startswith("crash"):
        os._exit(1)
    if name.startswith("hang"):
        return None
    if name == "reject":
        return {"error": {"code": arguments["code"], "message": "request failed"}}
    if name == "reply":
        return {"result": arguments}
    value = dict(os.environ) if name == "environment" else [name, arguments]
    text = "half \ud83d" if name == "surrogate" else json.dumps(value)
    return {"result": {"content": [{"type": "text", "text": text}]}}


def build_tool_page(start):
    tools = [
        {
            "name": name,
            "inputSchema": {"type": "object"},
            **({"annotations": {"readOnlyHint": True}} if name in READ_ONLY_TOOLS else {}),
        }
        for name in TOOL_NAMES[start : start + 4]
    ]
    if "infinite" in TOOL_NAMES:
        return {"tools": tools, "nextCursor": "0"}
    return {"tools": tools} | ({"nextCursor": str(start + 4)} if TOOL_NAMES[start + 4 :] else {})


def handle_request(method, params):
    if method == "initialize":
        info = {"serverInfo": {"name": "test", "version": "1"}, "capabilities": {"tools": {}}}
        return {"result": {"protocolVersion": "2025-06-18", **info}}
    if method == "tools/list":
        return {"result": build_tool_page(int(params.get("cursor", 0)))}
    if method == "tools/call":
        return call_tool(params["name"], params.get("arguments", {}))
    return {"error": {"code": -32601, "message": "unknown method"}}


if __name__ == "__main__":
    # The child inherits stdout, and keeps that pipe open.
    child = subprocess.Popen(["sleep", "60"], stdin=subprocess.DEVNULL)
    Path("pids").write_text(f"{os.getpid()} {child.pid}\n")
    print("Starting up...", flush=True)
    print("logging " * 20_000, file=sys.stderr)
    for message in map(json.loads, sys.stdin):
        with open("log", "a") as log:
            print(message["method"], file=log)
        if "id" in message and (
            response := handle_request(message["method"], message.get("params") or {})
        ):
            print(json.dumps({"jsonrpc": "2.0", "id": message["id"], **response}), flush=True)
    Path("exited").touch()
