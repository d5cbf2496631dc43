"""A threaded Chat Completions server on a loopback socket, which records its requests."""

import sys
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.providers.support import encode_sse

TEXT_EVENT = encode_sse({"choices": [{"delta": {"content": "Hi"}}]})
FINAL_EVENTS = encode_sse({"choices": [{"delta": {}, "finish_reason": "stop"}]}, b"[DONE]")


class LoopbackHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        self.server.requests.append((self.client_address, self.path, self.headers))
        with suppress(OSError):
            self.server.send_reply(self)

    def start_response(self, status=200, **headers):
        self.send_response_only(status)
        if self.close_connection:
            self.send_header("connection", "close")
        for name, value in {"transfer-encoding": "chunked", **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()

    def write_chunks(self, *blocks):
        for block in blocks:
            self.wfile.write(b"%x\r\n%b\r\n" % (len(block), block))

    def wait_for_disconnect(self):
        self.rfile.read(1)
        self.close_connection = True
        self.server.disconnected.set()


def send_text_reply(handler, **headers):
    handler.start_response(**headers)
    handler.write_chunks(TEXT_EVENT, FINAL_EVENTS, b"")


class LoopbackServer(ThreadingHTTPServer):
    request_queue_size = 512

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), OSError):
            raise

    @property
    def connection_count(self):
        return len({address for address, _, _ in self.requests})


@contextmanager
def serve_loopback(send_reply=send_text_reply, ssl_context=None):
    with LoopbackServer(("127.0.0.1", 0), LoopbackHandler) as server:
        server.send_reply, server.requests, server.disconnected = send_reply, [], threading.Event()
        server.url = f"{'https' if ssl_context else 'http'}://127.0.0.1:{server.server_port}"
        if ssl_context:
            server.socket = ssl_context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
