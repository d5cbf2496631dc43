"""A Chat Completions server on loopback that follows a script and records billed usage."""

import json
import threading
from collections import defaultdict
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from decimal import Decimal
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from agentloop.providers import Price, connect

PRICE = Price(input=3, output=15)


@dataclass
class Charge:
    plan_name: str | None
    input_tokens: int
    output_tokens: int


def build_prompt(name, *steps):
    """Return a prompt that makes the model execute `steps` and then answer with `name`.

    A step is a list of calls, each a tool's name and its arguments.
    """
    return f"PLAN {json.dumps([name, steps])}"


def get_planned_reply(request):
    """Return the plan's name and the reply: text, or tool calls as (id, tool, arguments)."""
    messages = request["messages"]
    prompts = [
        text.partition("PLAN ")[2]
        for message in messages
        if "PLAN " in (text := get_message_text(message))
    ]
    if "<steps>" in get_message_text(messages[-1]):  # a summary request
        return None, "All went well so far."
    name, steps = json.JSONDecoder().raw_decode(prompts[0])[0]
    # Derive the step index from the last call ID, which survives a compaction.
    call_ids = [call["id"] for message in messages for call in message.get("tool_calls") or ()]
    step_index = int(call_ids[-1].split("_")[1]) + 1 if call_ids else 0
    if step_index == len(steps):
        return name, name
    return name, [
        (f"step_{step_index}_{index}", *call) for index, call in enumerate(steps[step_index])
    ]


def get_message_text(message):
    content = message.get("content") or ""
    return (
        content if isinstance(content, str) else "\n".join(part.get("text", "") for part in content)
    )


def connect_provider(base_url, account):
    """Return a provider whose usage is billed to `account`, which is sent as the model name."""
    options = {"api_key": "sk-never-stored", "context_window": 50_000, "price": PRICE}
    return connect(f"openai-chat:{account}", base_url=base_url, **options)


class ModelServer(ThreadingHTTPServer):
    request_queue_size = 512

    def __init__(self, script):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.script = script
        self.base_url = f"http://127.0.0.1:{self.server_port}/v1"
        self.charges = defaultdict(list)

    def get_billed_tokens(self, account):
        return sum(charge.input_tokens + charge.output_tokens for charge in self.charges[account])

    def get_billed_usd(self, account):
        costs = (
            3 * charge.input_tokens + 15 * charge.output_tokens for charge in self.charges[account]
        )
        return Decimal(sum(costs)) / 1_000_000


class _Handler(BaseHTTPRequestHandler):
    def handle(self):
        with suppress(ConnectionError):  # tests kill their clients
            super().handle()

    def do_POST(self):
        body = self.rfile.read(content_length := int(self.headers["Content-Length"]))
        if len(body) < content_length:
            return
        if not self.path.endswith("/chat/completions"):
            self.send_error(404)
            return
        request = json.loads(body)
        name, reply = self.server.script(request)
        delta = {"content": reply} if isinstance(reply, str) else _build_tool_call_delta(reply)
        reply_tokens = len(json.dumps(reply)) // 5 + 1
        max_output_tokens = request.get("max_completion_tokens") or request["max_tokens"]
        charge = Charge(name, len(body) // 5, min(reply_tokens, max_output_tokens))
        self.server.charges[request["model"]].append(charge)
        usage = {"prompt_tokens": charge.input_tokens, "completion_tokens": charge.output_tokens}
        choice = {
            "index": 0,
            "delta": delta,
            "finish_reason": "length" if reply_tokens > max_output_tokens else "stop",
        }
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        chunk = json.dumps({"choices": [choice], "usage": usage})
        self.wfile.write(f"data: {chunk}\n\ndata: [DONE]\n\n".encode())

    def log_message(self, *_):
        pass


def _build_tool_call_delta(calls):
    return {
        "tool_calls": [
            {
                "index": index,
                "id": call_id,
                "function": {"name": tool, "arguments": json.dumps(arguments)},
            }
            for index, (call_id, tool, arguments) in enumerate(calls)
        ]
    }


@contextmanager
def serve_model(script=get_planned_reply):
    with ModelServer(script) as model:
        thread = threading.Thread(target=model.serve_forever, args=[0.02])
        thread.start()
        try:
            yield model
        finally:
            model.shutdown()
            thread.join()
