"""A scripted Chat Completions server on the loopback interface."""

import json
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

EVENT_TIMEOUT = 60  # seconds


@dataclass
class MockReply:
    chunks: list = field(default_factory=list)
    """Strings to send, and `threading.Event` objects to wait for."""
    calls: list = field(default_factory=list)
    disconnect: bool = False
    """Close the stream without a finish reason."""
    finish_reason: str = "stop"


def build_call_reply(name, /, **arguments):
    return MockReply(calls=[(name, arguments)])


class ModelServer(ThreadingHTTPServer):
    """`script` is a list of replies, or a function of the request body.

    Each reply reports 100 input tokens and 10 output tokens.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _RequestHandler)
        self.script, self.requests, self.authorization_headers = [], [], []
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.flags = ["--model", "openai-chat:fake", "--base-url", self.url]

    @property
    def tool_names(self):
        return {tool["function"]["name"] for tool in self.requests[-1].get("tools", [])}

    @property
    def last_message(self):
        return self.requests[-1]["messages"][-1]["content"]


class _RequestHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        model = self.server
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        model.requests.append(body)
        model.authorization_headers.append(self.headers["authorization"])
        reply = model.script(body) if callable(model.script) else model.script.pop(0)
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.end_headers()
        with suppress(ConnectionError):
            self._stream_reply(
                MockReply([reply]) if isinstance(reply, str) else reply, len(body["messages"])
            )

    def _stream_reply(self, reply, message_count):
        for chunk in reply.chunks:
            if isinstance(chunk, str):
                self._send_chunk({"content": chunk})
            else:
                chunk.wait(EVENT_TIMEOUT)
        for index, (name, arguments) in enumerate(reply.calls):
            function = {"name": name, "arguments": json.dumps(arguments)}
            tool_call = {
                "index": index,
                "id": f"call_{message_count}_{index}",
                "function": function,
            }
            self._send_chunk({"tool_calls": [tool_call]})
        if not reply.disconnect:
            self._send_chunk(
                {}, reply.finish_reason, usage={"prompt_tokens": 100, "completion_tokens": 10}
            )
            self.wfile.write(b"data: [DONE]\n\n")

    def _send_chunk(self, delta, finish_reason=None, **fields):
        event = {
            "choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}],
            **fields,
        }
        self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())

    def log_message(self, *_):
        pass


@contextmanager
def serve_model():
    with ModelServer() as model:
        threading.Thread(target=model.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield model
        finally:
            model.shutdown()
