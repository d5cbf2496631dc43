"""Images and PDFs from `read_file` reach the model whenever they fit its context window."""

import struct

import pytest

from agentloop import AgentLoop, NodeInput, NodeSpec
from agentloop.testing import ScriptedProvider, call
from tests.tools.support import create_files


def build_png(width, height):
    header = struct.pack(">I4sIIBBBBB", 13, b"IHDR", width, height, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + header + bytes(4)


def build_pdf(page_count):
    references = " ".join(f"{number + 3} 0 R" for number in range(page_count))
    objects = [
        "/Type /Catalog /Pages 2 0 R",
        f"/Type /Pages /Kids [{references}] /Count {page_count}",
        *["/Type /Page /Parent 2 0 R /MediaBox [0 0 595 842]"] * page_count,
    ]
    body = "".join(f"{n} 0 obj\n<< {text} >>\nendobj\n" for n, text in enumerate(objects, 1))
    return f"%PDF-1.4\n{body}trailer\n<< /Root 1 0 R >>\n%%EOF\n".encode()


async def read_files(files, root, contents, model, context_window):
    """Return the results of one batch of `read_file` calls, as the model received them."""
    create_files(root, {str(index): data for index, data in enumerate(contents)})
    calls = [call("read_file", {"path": str(index)}) for index in range(len(contents))]
    provider = ScriptedProvider([calls, "Done."], name=model, context_window=context_window)
    spec = NodeSpec("reader", tools=[files.read_file])
    assert (await AgentLoop(provider).run_node(NodeInput(spec, "Review."))).output == "Done."
    return provider.requests[-1].messages[-1].results


@pytest.mark.parametrize("model", ["openai:gpt-4o", "anthropic:claude-sonnet-5-6"])
@pytest.mark.parametrize(
    "contents",
    [[build_png(4000, 3000)] * 12, [build_pdf(21)], [build_pdf(9), build_png(900, 600)] * 2],
    ids=["photos", "document", "mixed"],
)
async def test_all_media_that_fits_is_sent(files, root, model, contents):
    results = await read_files(files, root, contents, model, 128_000)
    assert [len(result.media) for result in results] == [1] * len(contents)


async def test_only_the_file_that_cannot_fit_is_omitted(files, root):
    contents = [build_png(800, 600), build_pdf(90), build_png(640, 480)]
    results = await read_files(files, root, contents, "anthropic:claude-sonnet-5-6", 32_000)
    assert [len(result.media) for result in results] == [1, 0, 1]
    assert "application/pdf" in results[1].text
