"""A tool that truncates or pages its output returns each secret whole, or omits it."""

import re

import pytest

from agentloop import ToolError
from agentloop.tools import file_tools, shell_tool
from agentloop.tools.secret_boundaries import SecretBoundaries
from tests.tools.fetch.test_fetch import FakeNetwork, build_response
from tests.tools.support import call_tool, index_by_name

SECRET = "ZQ8-KD72-LM41-XW90"


@pytest.fixture(autouse=True)
def set_secret(monkeypatch):
    monkeypatch.setenv("DEPLOY_TOKEN", SECRET)


@pytest.mark.parametrize("convert", [str, str.encode])
@pytest.mark.parametrize("form", ["pä/ßwörd 0123456789", "p%C3%A4%2F%C3%9Fw%C3%B6rd%200123456789"])
def test_only_an_index_inside_a_secret_moves(monkeypatch, convert, form):
    monkeypatch.setenv("DB_PASSWORD", "pä/ßwörd 0123456789")
    data, boundaries = convert(f"é {form} é"), SecretBoundaries()
    start, end = len(convert("é ")), len(convert(f"é {form}"))
    for index in range(len(data) + 2):
        expected = (start, end) if start < index < end else (index, index)
        assert (boundaries.find_start(data, index), boundaries.find_end(data, index)) == expected


@pytest.mark.parametrize("filler_size", [10, 100_000])
async def test_shell_omits_secrets_at_the_end_of_head_and_start_of_tail(tmp_path, filler_size):
    (tmp_path / "log").write_text(f"head {SECRET}{'.' * filler_size}{SECRET} tail")
    output = await call_tool(shell_tool(tmp_path, max_output=30), command="cat log")
    assert output == f"head \n[{filler_size + 2 * len(SECRET):,} bytes left out]\n tail"


async def test_failed_command_does_not_split_a_url_password(tmp_path):
    (tmp_path / "log").write_text("db://me:UNLISTED@host " + "." * 100)
    with pytest.raises(ToolError, match=r"^db\n\[108 bytes"):
        await call_tool(shell_tool(tmp_path, max_output=24), command="cat log; false")


async def test_pages_of_a_long_line_split_no_secret(tmp_path):
    (tmp_path / "a").write_text(text := f"{SECRET}." * 6000)
    read_file, pages, column = index_by_name(file_tools(tmp_path)).read_file, [], 1
    while column:
        page = await call_tool(read_file, path="a", column=int(column))
        pages.append(page.removeprefix("1\t").partition("\n")[0])
        column = (match := re.search(r"column=(\d+)", page)) and match[1]
    assert len(pages) == 3
    assert "".join(pages) == text
    assert [set(page.replace(SECRET, "")) for page in pages] == [{"."}] * 3


@pytest.mark.parametrize("offset", [0, (1 << 20) + (1 << 16) - 20_600, (1 << 20) + 61_000])
async def test_search_excerpts_split_no_secret(tmp_path, offset):
    """The two large offsets put a match at each end of the overlap between two chunks."""
    (tmp_path / "a").write_text("." * offset + f"{SECRET * 3}.needle." * 12 + "." * 30_000)
    search_files = index_by_name(file_tools(tmp_path)).search_files
    for pattern in ("needle", r"(needle.*){6}", r"needle.{0,60}$", "^.{0,60}needle"):
        output = await call_tool(search_files, pattern=pattern)
        excerpts = re.findall(r"\] (.*)", output)
        assert excerpts or pattern != "needle"
        assert set("".join(excerpts).replace(SECRET, "")) <= set(".needle")


async def test_fetch_omits_a_secret_at_the_limit():
    network = FakeNetwork(
        build_response(f"key: {SECRET} more".encode()),
        max_bytes=15,
    )
    output = await call_tool(network.fetch, url="http://site.test/")
    assert output == "[http://site.test/]\nkey: \n[Cut at the limit of 15 bytes.]"

    network = FakeNetwork(build_response(("." * 1990 + SECRET).encode(), 500))
    with pytest.raises(ToolError, match=r"\n\.{1990}$"):
        await call_tool(network.fetch, url="http://site.test/")
