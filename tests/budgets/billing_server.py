"""A loopback Chat Completions server with its own tokenizer and its own record of billed usage."""

import json
import threading
import time
from bisect import bisect_right
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from decimal import Decimal
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count

from agentloop.providers import Price, connect

PRICE = Price(input=3, output=15)


@dataclass
class Reply:
    text: str = ""
    calls: tuple = ()
    """Pairs of a tool name and arguments. Sent only if the entire reply is within `max_tokens`."""
    disconnects: bool = False
    """Whether the connection closes before the finish reason. The output is still billed."""


@dataclass
class Charge:
    request: dict
    input_tokens: int
    output_tokens: int


class Account:
    """One test's model and charges. `script` returns the reply before `max_tokens` is applied."""

    def __init__(self, base_url, count_tokens):
        self.base_url = base_url
        self.count_tokens = cache(count_tokens)
        self.script = lambda request: Reply("Done.")
        self.reports_usage = True
        self.latency = 0
        self.charges = []
        self.max_concurrency = 0
        self._active_requests = []
        self._call_ids = count(10**23)

    def connect(self, model="openai-chat:SmolLM2"):
        return connect(model, base_url=self.base_url, price=PRICE, context_window=200_000)

    def get_billed_amount(self, key="tokens"):
        return sum(
            compute_budget_amount(key, charge.input_tokens, charge.output_tokens)
            for charge in self.charges
        )

    def handle_request(self, request):
        """Record the charge; return the stream's events and whether the stream is complete."""
        self._active_requests.append(None)
        self.max_concurrency = max(self.max_concurrency, len(self._active_requests))
        time.sleep(self.latency)
        reply = self.script(request)
        delta, output_tokens, finish_reason = self._build_delta(reply, request["max_tokens"])
        charge = Charge(request, sum(map(self.count_tokens, render_prompt(request))), output_tokens)
        self.charges.append(charge)
        self._active_requests.pop()
        events = [{"choices": [{"index": 0, "delta": delta}]}]
        if reply.disconnects:
            return events, False
        events.append({"choices": [{"index": 0, "delta": {}, "finish_reason": finish_reason}]})
        if self.reports_usage:
            usage = {
                "prompt_tokens": charge.input_tokens,
                "completion_tokens": charge.output_tokens,
            }
            events.append({"choices": [], "usage": usage})
        return events, True

    def _build_delta(self, reply, max_tokens):
        calls = [
            {
                "index": index,
                "id": f"call_{next(self._call_ids)}",
                "type": "function",
                "function": {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)},
            }
            for index, (name, arguments) in enumerate(reply.calls)
        ]
        reply_tokens = self.count_tokens(reply.text) + sum(
            self.count_tokens(serialize_call(call)) for call in calls
        )
        if reply_tokens <= max_tokens:
            delta = {"content": reply.text, "tool_calls": calls}
            return delta, reply_tokens, "tool_calls" if calls else "stop"
        lengths = range(0, len(reply.text), 1 + len(reply.text) // 500)
        index = bisect_right(
            lengths, max_tokens, key=lambda length: self.count_tokens(reply.text[:length])
        )
        return {"content": reply.text[: index and lengths[index - 1]]}, max_tokens, "length"


def compute_budget_amount(key, input_tokens, output_tokens):
    """Return the amount that a call consumes of the limit named `key`."""
    return {
        "tokens": input_tokens + output_tokens,
        "input_tokens": input_tokens,
        "output_tokens": output_tokens,
        "usd": Decimal(input_tokens * PRICE.input + output_tokens * PRICE.output) / 10**6,
    }[key]


def serialize_call(call):
    function = call["function"]
    return f'\n<tool_call>{{"name": "{function["name"]}", "arguments": {function["arguments"]}}}'


def render_prompt(request):
    """Yield the segments of the prompt, formatted like a chat template."""
    if tools := request.get("tools"):
        yield "<|im_start|>system\nYou may call these tools, each inside <tool_call> tags:\n"
        yield from (json.dumps(tool) + "\n" for tool in tools)
    if schema := request.get("response_format"):
        yield json.dumps(schema)
    for message in request["messages"]:
        yield f"<|im_start|>{message['role']}\n"
        yield message["content"] or ""
        yield from map(serialize_call, message.get("tool_calls", ()))
        yield "<|im_end|>\n"
    yield "<|im_start|>assistant\n"


class RequestHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        events, is_complete = self.server.account.handle_request(request)
        lines = [*map(json.dumps, events), *["[DONE]"] * is_complete]
        body = "".join(f"data: {line}\n\n" for line in lines).encode()
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Content-Length", str(len(body) + (not is_complete)))
        self.end_headers()
        self.wfile.write(body)
        self.close_connection = not is_complete

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def log_message(self, *arguments):
        pass


class BillingServer(ThreadingHTTPServer):
    request_queue_size = 256

    def open_account(self, count_tokens):
        self.account = Account(f"http://127.0.0.1:{self.server_port}/v1", count_tokens)
        return self.account


@contextmanager
def serve_billing():
    with BillingServer(("127.0.0.1", 0), RequestHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
