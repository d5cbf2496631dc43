"""Every request here goes to a fake transport, or to a loopback server that the test started."""

import gzip
import ssl
import subprocess
import threading
import tracemalloc
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import anyio
import httpx
import pytest

from agentloop.errors import MisuseError
from agentloop.messages import Media
from agentloop.nodes.tool_context import ToolError
from agentloop.tools import fetch_tool
from agentloop.tools.fetch import download
from agentloop.values.capability import Capability
from tests.tools.support import PNG, call_tool

PUBLIC_ADDRESS = "93.184.216.34"


class FakeNetwork:
    """A fake resolver and transport. Each request gets the next response."""

    def __init__(self, *responses, dns_records=None, **options):
        self.responses, self.dns_records = list(responses), dns_records or {}
        self.requests, self.lookups = [], []
        transport = httpx.MockTransport(self.handle_request)
        self.fetch = fetch_tool(resolver=self.resolve_host, transport=transport, **options)

    async def resolve_host(self, host):
        self.lookups.append(host)
        return self.dns_records.get(host, [PUBLIC_ADDRESS])

    def handle_request(self, request):
        self.requests.append(request)
        if isinstance(response := self.responses.pop(0), Exception):
            raise response
        return response


def build_response(body=b"ok", status=200, **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return httpx.Response(status, headers=headers, stream=httpx.ByteStream(body))


def build_redirect(location):
    return build_response(b"", 302, location=location, set_cookie="session=1")


NON_PUBLIC_ADDRESSES = """
    127.0.0.1 0.0.0.0 10.1.2.3 172.16.0.1 192.168.1.1 169.254.7.7 100.64.0.1 192.0.0.100 198.18.0.1
    224.0.0.1 255.255.255.255 168.63.129.16 :: ::1 fe80::1 fec0::1 fd00::1 ff0e::1 ::ffff:127.0.0.1
    ::ffff:a01:203 ::7f00:1 64:ff9b::a01:203 64:ff9b:1::1 2002:7f00:1:: 2001::1 ::ffff:0:7f00:1
"""


@pytest.mark.parametrize("address", NON_PUBLIC_ADDRESSES.split())
async def test_non_public_address_is_rejected_as_literal_dns_result_and_redirect(address):
    literal = f"http://[{address}]/" if ":" in address else f"http://{address}/"
    network = FakeNetwork(
        build_redirect(literal),
        build_redirect("//in.test"),
        dns_records={"in.test": [PUBLIC_ADDRESS, address]},
    )
    for url in (literal, "http://in.test/", "http://out.test/", "http://out.test/"):
        with pytest.raises(ToolError, match="private or reserved"):
            await call_tool(network.fetch, url=url)
    assert [request.headers["host"] for request in network.requests] == ["out.test"] * 2


@pytest.mark.parametrize("address", [PUBLIC_ADDRESS, "2606:4700::1", "64:ff9b::5db8:d822"])
async def test_request_uses_validated_address(address):
    network = FakeNetwork(build_response(), dns_records={"xn--bcher-kva.test": [address]})
    assert (await call_tool(network.fetch, url="https://bücher.test:8443/a?b=c")).endswith("\nok")
    (request,) = network.requests
    assert (request.url.host, request.url.port, request.url.raw_path) == (address, 8443, b"/a?b=c")
    assert request.headers["host"] == "xn--bcher-kva.test:8443"
    assert [request.extensions["sni_hostname"]] == network.lookups == ["xn--bcher-kva.test"]


async def test_allow_private_permits_only_listed_networks():
    network = FakeNetwork(build_response(), allow_private=["10.2.0.0/16"])
    await call_tool(network.fetch, url="http://10.2.3.4/")
    with pytest.raises(ToolError, match="private"):
        await call_tool(network.fetch, url="http://10.3.3.4/")
    for invalid in (["intranet"], "10.0.0.0/8"):
        with pytest.raises(MisuseError):
            fetch_tool(allow_private=invalid)


async def test_host_outside_capability_is_not_resolved():
    network = FakeNetwork(build_redirect("https://other.test/"))
    for url in ("https://other.test/", "https://docs.site.test/"):
        with pytest.raises(ToolError, match=r"other\.test is not among"):
            await call_tool(network.fetch, Capability(hosts=["*.site.test"]), url=url)
    assert network.lookups == ["docs.site.test"]


@pytest.mark.parametrize(
    "url",
    ["file:///tmp/x", "ftp://a.test", "http://u:p@a.test", "http://[::g]", "http://a.test:99999"],
)
async def test_invalid_url_is_rejected_also_in_redirect(url):
    network = FakeNetwork(build_redirect(url))
    for initial_url in (url, "http://a.test"):
        with pytest.raises(ToolError, match="URL"):
            await call_tool(network.fetch, url=initial_url)
    assert len(network.requests) == 1


async def test_redirects_are_limited_and_send_no_cookies():
    network = FakeNetwork(
        build_redirect("../b"), build_response(), *(build_redirect("/") for _ in range(11))
    )
    assert await call_tool(network.fetch, url="http://a.test/x/y/z") == "[http://a.test/x/b]\nok"
    assert network.requests[1].headers["host"] == "a.test"
    assert "cookie" not in network.requests[1].headers
    with pytest.raises(ToolError, match="10 redirects"):
        await call_tool(network.fetch, url="http://a.test/")


async def test_next_address_is_tried_after_connect_error():
    network = FakeNetwork(
        httpx.ConnectError("down"),
        build_response(),
        dns_records={"a.test": ["2606:4700::1", PUBLIC_ADDRESS]},
    )
    assert (await call_tool(network.fetch, url="http://a.test")).endswith("ok")


async def test_infinite_body_is_truncated():
    async def generate_infinite_body():
        while True:
            await anyio.lowlevel.checkpoint()
            yield b"abc"

    network = FakeNetwork(httpx.Response(200, content=generate_infinite_body()), max_bytes=5)
    page = await call_tool(network.fetch, url="http://a.test/")
    assert page == "[http://a.test/]\nabcab\n[Cut at the limit of 5 bytes.]"


async def test_decompression_stops_at_max_bytes():
    network = FakeNetwork(
        build_response(gzip.compress(b"a" * (32 << 20)), content_encoding="gzip"), max_bytes=1000
    )
    tracemalloc.start()
    try:
        page = await call_tool(network.fetch, url="http://a.test/")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert page.split("\n")[1:] == ["a" * 1000, "[Cut at the limit of 1,000 bytes.]"]
    assert peak < 8 << 20


@pytest.mark.parametrize(
    ("body", "options", "message"),
    [
        (gzip.compress(b"text" * 9)[:-12], {"content_encoding": "gzip"}, "corrupt gzip"),
        (b"x", {"content_encoding": "gzip, gzip"}, "although gzip"),
        (b"PK\3\4\0", {"content_type": "application/zip"}, r"binary data \(application/zip"),
        (b"x", {"content_type": "text/plain; charset=zlib"}, "unknown charset"),
        (b"Try later", {"status": 503}, "503 Service Unavailable.\nTry later"),
        (PNG * 9, {}, "image/png is over the limit"),
    ],
    ids=["truncated gzip", "nested gzip", "binary", "charset", "status", "large image"],
)
async def test_unusable_response_error_names_cause(body, options, message):
    with pytest.raises(ToolError, match=message):
        await call_tool(
            FakeNetwork(build_response(body, **options), max_bytes=200).fetch, url="http://a.test/"
        )


async def test_image_and_charset_are_decoded():
    network = FakeNetwork(
        build_response(PNG),
        build_response("café".encode("latin-1"), content_type="text/x; charset=latin-1"),
    )
    assert await call_tool(network.fetch, url="http://a.test/") == Media.from_bytes(
        PNG, "image/png"
    )
    assert (await call_tool(network.fetch, url="http://a.test/")).endswith("café")


async def test_html_is_converted_to_text_unless_raw():
    html = """<title>T</title><script>if (a<b) x()</script><![odd]><h1>Fish &amp;
        chips</h1><p>See <a href="/menu">the <b>menu</b></a>.<pre>a\n  b</pre>
        <table><tr><th>x<th>y<tr><td>1<td>2</table>R&D"""
    network = FakeNetwork(
        *(build_response(html.encode(), content_type="text/html") for _ in range(2))
    )
    assert await call_tool(network.fetch, url="http://a.test/") == (
        "[http://a.test/]\nT\nFish & chips\nSee the menu (http://a.test/menu).\na\n  b\n"
        "x | y\n1 | 2\nR&D"
    )
    assert (await call_tool(network.fetch, url="http://a.test/", raw=True)).endswith(html)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = gzip.compress(f"for {self.headers['Host']}".encode())
        self.send_response(200)
        self.send_header("Content-Encoding", "gzip")
        self.send_header("Content-Length", len(body) + (self.path == "/truncated"))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@contextmanager
def run_server(tls=None):
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


async def resolve_to_loopback(host):
    return ["127.0.0.1"]


async def test_loopback_server_requires_allow_private_and_proxy_is_ignored(monkeypatch):
    with run_server() as port:
        for host in ("localhost", "127.1", "2130706433", "0x7f.0.0.1"):
            with pytest.raises(ToolError, match="private"):
                await call_tool(fetch_tool(), url=f"http://{host}:{port}/")
        monkeypatch.setenv("ALL_PROXY", f"socks5://127.0.0.1:{port}")
        fetch = fetch_tool(allow_private=True, resolver=resolve_to_loopback)
        assert (await call_tool(fetch, url=f"http://a.test:{port}/")).endswith(f"for a.test:{port}")
        with pytest.raises(ToolError, match="complete message body"):
            await call_tool(fetch, url=f"http://a.test:{port}/truncated")


async def test_certificate_is_verified_against_host_name(tmp_path, monkeypatch):
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key"
    command += " -out cert -subj /CN=a.test -addext subjectAltName=DNS:a.test"
    subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert"))
    monkeypatch.setattr(download, "_get_tls_context", download._get_tls_context.__wrapped__)
    fetch = fetch_tool(allow_private=True, resolver=resolve_to_loopback)
    with run_server(tls) as port:
        assert "for a.test" in await call_tool(fetch, url=f"https://a.test:{port}/")
        with pytest.raises(ToolError, match="mismatch"):
            await call_tool(fetch, url=f"https://b.test:{port}/")
