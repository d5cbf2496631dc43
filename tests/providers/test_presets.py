"""Vendor presets: endpoints, request fields and context window probes."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import httpx
import pytest

from agentloop.provider import ModelSettings, Preamble
from agentloop.providers.presets import PRESETS
from tests.providers.support import (
    build_request,
    capture_request,
    capture_request_body,
    connect_mock,
)


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.mark.parametrize(
    "vendor", [vendor for vendor, preset in PRESETS.items() if preset.protocol == "chat"]
)
async def test_chat_preset_uses_its_max_tokens_field(vendor, cloud_environment):
    body = await capture_request_body(f"{vendor}:m", build_request())
    name = (
        "max_completion_tokens"
        if vendor in ("openai-chat", "azure-chat", "groq", "xai")
        else "max_tokens"
    )
    assert {key: value for key, value in body.items() if key.startswith("max_")} == {name: 100}


@pytest.mark.parametrize(
    ("vendor", "path", "response_json", "context_window"),
    [
        ("llamacpp", "/props", {"default_generation_settings": {"n_ctx": 4096}}, 4096),
        ("vllm", "/v1/models", {"data": [{"id": "m", "max_model_len": 8192}]}, 8192),
        ("ollama", "/api/ps", {"models": [{"name": "m:latest", "context_length": 2048}]}, 2048),
        ("ollama", "/api/ps", {"models": []}, None),
        ("vllm", "/v1/models", "<html>", None),
        ("llamacpp", "/props", httpx.ConnectError("down"), None),
    ],
)
async def test_concurrent_runs_share_one_probe(vendor, path, response_json, context_window):
    async def handle_request(request):
        requested_paths.append(request.url.path)
        await anyio.lowlevel.checkpoint()
        if isinstance(response_json, Exception):
            raise response_json
        return httpx.Response(200, json=response_json)

    async def record_context_window():
        context_windows.append((await provider.describe(Preamble())).context_window)

    requested_paths, context_windows, provider = [], [], connect_mock(f"{vendor}:m", handle_request)
    async with anyio.create_task_group() as group:
        for _ in range(5):
            group.start_soon(record_context_window)
    assert (requested_paths, context_windows) == (
        ["/api/generate"] * (vendor == "ollama") + [path],
        [context_window] * 5,
    )


async def test_ollama_model_is_loaded_before_probe():
    def handle_request(request):
        if request.method == "POST":
            loaded_models.append(
                {"name": json.loads(request.content)["model"], "context_length": 4096}
            )
        return httpx.Response(200, json={"models": loaded_models})

    loaded_models = []
    assert (
        await connect_mock("ollama:qwen3:8b", handle_request).describe(Preamble())
    ).context_window == 4096


@pytest.mark.parametrize(
    ("model", "variables", "url_parts"),
    [
        ("gemini-3-flash", {"GOOGLE_CLOUD_LOCATION": "eu"}, "aiplatform.eu.rep/p/eu"),
        (
            "gemini-3-flash",
            {"GOOGLE_CLOUD_LOCATION": "", "CLOUD_ML_REGION": "us"},
            "aiplatform/p/global",
        ),
        (
            "claude",
            {"ANTHROPIC_VERTEX_PROJECT_ID": "q", "CLOUD_ML_REGION": "us"},
            "aiplatform.us.rep/q/us",
        ),
    ],
)
async def test_vertex_url_matches_vendor_sdks(
    model, variables, url_parts, cloud_environment, monkeypatch
):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    expected_url = "https://{}.googleapis.com/v1/projects/{}/locations/{}/".format(
        *url_parts.split("/")
    )
    assert str((await capture_request(f"vertex:{model}", build_request())).url).startswith(
        expected_url
    )


async def test_openrouter_context_compression_is_disabled():
    body = await capture_request_body("openrouter:a/m", build_request())
    assert body["plugins"] == [{"id": "context-compression", "enabled": False}]


async def test_together_disables_reasoning_with_its_own_field():
    request = build_request(settings=ModelSettings(reasoning_effort="none"))
    assert (await capture_request_body("together:m", request))["reasoning"] == {"enabled": False}


@pytest.mark.parametrize(
    "failure",
    [httpx.Response(503), httpx.Response(200, json={"data": []}), httpx.Response(200, text="Wait")],
)
async def test_failed_probe_is_repeated_until_it_succeeds(failure):
    listing = {"data": [{"id": "m", "max_model_len": 6000}]}
    responses = [failure, httpx.Response(200, json=listing)]
    provider, preamble = connect_mock("vllm:m", lambda _: responses.pop(0)), Preamble()
    infos = [await provider.describe(item) for item in (preamble, preamble, preamble, Preamble())]
    assert [info.context_window for info in infos] == [None, 6000, 6000, 6000]


async def test_waiting_run_probes_after_first_probe_is_cancelled():
    async def handle_request(request):
        if not first_scope.cancel_called:
            first_scope.cancel()
            await anyio.sleep_forever()
        return httpx.Response(200, json={"default_generation_settings": {"n_ctx": 3000}})

    async def record_context_window(scope):
        with scope:
            context_windows.append((await provider.describe(Preamble())).context_window)

    first_scope, context_windows = anyio.CancelScope(), []
    provider = connect_mock("llamacpp:m", handle_request)
    async with anyio.create_task_group() as group:
        group.start_soon(record_context_window, first_scope)
        await anyio.lowlevel.checkpoint()
        group.start_soon(record_context_window, anyio.CancelScope())
    assert context_windows == [3000]


def test_probes_overlap_in_several_threads_and_event_loops():
    def handle_request(request):
        barrier.wait(timeout=10)
        return httpx.Response(200, json={"default_generation_settings": {"n_ctx": 3000}})

    def describe_in_new_loop(backend):
        return anyio.run(provider.describe, Preamble(), backend=backend).context_window

    barrier, provider = threading.Barrier(3), connect_mock("llamacpp:m", handle_request)
    with ThreadPoolExecutor(3) as executor:
        windows = list(executor.map(describe_in_new_loop, ["asyncio", "asyncio", "trio"]))
    assert windows == [3000] * 3
