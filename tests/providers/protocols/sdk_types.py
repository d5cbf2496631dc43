"""Validation of request bodies against the vendors' SDK types, which are slow to import."""

import json
from collections.abc import Iterator
from functools import cache

from pydantic import BaseModel, TypeAdapter
lazy from anthropic.types.message_create_params import MessageCreateParamsStreaming
lazy from google.genai import types
lazy from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming
lazy from openai.types.responses.response_create_params import ResponseCreateParamsStreaming


def materialize_iterators(value):
    """Convert iterators to lists, because pydantic validates an `Iterable` only on iteration."""
    if isinstance(value, dict):
        return {key: materialize_iterators(item) for key, item in value.items()}
    return (
        [materialize_iterators(item) for item in value]
        if isinstance(value, list | Iterator)
        else value
    )


@cache
def get_sdk_type_adapter(protocol):
    if protocol == "openai-chat":
        return TypeAdapter(CompletionCreateParamsStreaming)
    if protocol == "openai-responses":
        return TypeAdapter(ResponseCreateParamsStreaming)
    return TypeAdapter(MessageCreateParamsStreaming)


def check_against_sdk(protocol, body):
    if protocol != "gemini":
        # Validation drops unknown keys, so equality shows that `body` has none.
        assert materialize_iterators(get_sdk_type_adapter(protocol).validate_python(body)) == body
        return

    class GeminiRequestBody(BaseModel, extra="forbid"):
        contents: list[types.Content]
        systemInstruction: types.Content
        tools: list[types.Tool]
        toolConfig: types.ToolConfig
        generationConfig: types.GenerationConfig

    GeminiRequestBody.model_validate_json(json.dumps(body))
