"""The server side of each protocol, for `StrictServer`. It shares no code with the adapters."""

import json
import re
from base64 import b64encode
from dataclasses import dataclass
from hashlib import sha256
from itertools import groupby


class RequestRejectedError(Exception):
    pass


@dataclass
class Block:
    kind: str
    """tool, system, user, assistant, thinking, call, result or media."""
    text: str
    serialized: str
    """The block as it was sent, without a cache marker."""
    id: str | None = None
    name: str | None = None
    state: str | None = None
    has_cache_marker: bool = False


def build_block(kind, text, raw, **fields):
    without_marker = {key: value for key, value in raw.items() if key != "cache_control"}
    return Block(
        kind,
        text,
        kind + json.dumps(without_marker),
        has_cache_marker="cache_control" in raw,
        **fields,
    )


def compute_digest(*texts):
    return sha256("\0".join(texts).encode()).hexdigest()[:24]


def reject_unless(condition, reason):
    if not condition:
        raise RequestRejectedError(reason)


def split_text(text):
    fragment_length = max(len(text) // 3, 1)
    return getattr(
        text,
        "fragments",
        [text[index : index + fragment_length] for index in range(0, len(text), fragment_length)],
    )


class Dialect:
    CALL_ID_PATTERN = r".{1,64}"

    def __init__(self):
        self.issued_state = {}
        """The reasoning state that later requests must return, by call id, item id or signature."""

    def validate_blocks(self, blocks):
        reject_unless(
            any(block.kind in ("user", "media") for block in blocks), "there is no user message"
        )
        unanswered, call_ids, follows_result = [], set(), False
        for block in blocks:
            if block.kind in ("tool", "call"):
                reject_unless(
                    re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", block.name), f"bad tool name {block.name}"
                )
            if block.kind == "result":
                reject_unless(block.id in unanswered, f"result {block.id} matches no call")
                reject_unless(block.text.strip(), "a result is empty")
                unanswered.remove(block.id)
            elif follows_result or block.kind in ("user", "media"):
                reject_unless(not unanswered, f"calls {unanswered} have no result")
            if block.kind == "call":
                reject_unless(
                    re.fullmatch(self.CALL_ID_PATTERN, block.id), f"bad call id {block.id}"
                )
                reject_unless(block.id not in call_ids, f"duplicate call id {block.id}")
                reject_unless(
                    re.fullmatch(r"(?s)\s*\{.*\}\s*", block.text), "arguments are not an object"
                )
                json.loads(block.text)
                call_ids.add(block.id)
                unanswered.append(block.id)
            follows_result = block.kind == "result"
        reject_unless(not unanswered, f"calls {unanswered} have no result")
        self.validate_state(blocks)

    def are_tools_allowed(self, body):
        return "tools" in body and body.get("tool_choice") not in ("none", {"type": "none"})

    def build_error(self, message, code=None):
        return {"error": {"message": message, "type": "invalid_request_error", "code": code}}

    def encode_event(self, event):
        name = f"event: {event['type']}\n" if isinstance(event, dict) and "type" in event else ""
        return f"{name}data: {event if isinstance(event, str) else json.dumps(event)}\n\n".encode()


class Chat(Dialect):
    """OpenAI's history rules, with DeepSeek's rule for reasoning."""

    CALL_ID_PATTERN = r".{1,40}"

    def parse_request(self, body):
        reject_unless("tools" in body or "tool_choice" not in body, "tool_choice needs tools")
        tools = [tool["function"] for tool in body.get("tools", ())]
        blocks = [build_block("tool", json.dumps(tool), tool, name=tool["name"]) for tool in tools]
        for message in body["messages"]:
            role, content = message["role"], message.get("content")
            reject_unless(content or message.get("tool_calls"), f"a {role} message is empty")
            if role == "tool":
                reject_unless(isinstance(content, str), "a tool message must contain only text")
                blocks.append(build_block("result", content, message, id=message["tool_call_id"]))
                continue
            if reasoning := message.get("reasoning_content"):
                blocks.append(build_block("thinking", reasoning, {"text": reasoning}))
            for part in [{"text": content}] if isinstance(content, str) else content or ():
                blocks.append(
                    build_block(role if "text" in part else "media", part.get("text", ""), part)
                )
            for call in message.get("tool_calls", ()):
                name, arguments = call["function"]["name"], call["function"]["arguments"]
                blocks.append(
                    build_block("call", arguments, call, id=call["id"], name=name, state=reasoning)
                )
        return blocks

    def validate_state(self, blocks):
        for block in blocks:
            if block.kind == "call":
                reject_unless(
                    block.state == self.issued_state.get(block.id),
                    "reasoning_content must be passed back",
                )

    def get_max_tokens(self, body):
        return body.get("max_tokens") or body["max_completion_tokens"]

    def check_context_window(self, input_tokens, max_tokens, window):
        return input_tokens + max_tokens > window and self.build_error(
            f"This model's maximum context length is {window} tokens. However, you requested "
            f"{input_tokens + max_tokens} tokens ({input_tokens} in the messages, "
            f"{max_tokens} in the completion). Please reduce "
            "the length of the messages or completion.",
            "context_length_exceeded",
        )

    def iter_events(self, reply, usage, tag):
        def build_event(delta, finish=None):
            choice = {"index": 0, "delta": delta, "finish_reason": finish}
            return {"id": f"chatcmpl-{tag}", "object": "chat.completion.chunk", "choices": [choice]}

        yield build_event({"role": "assistant", "content": ""})
        yield from (
            build_event({"reasoning_content": fragment}) for fragment in split_text(reply.thinking)
        )
        yield from (build_event({"content": fragment}) for fragment in split_text(reply.text))
        for index, (name, arguments) in enumerate(reply.calls):
            call_id = f"functions.chat:{tag}{index}"
            self.issued_state[call_id] = reply.thinking or None
            yield build_event(
                {"tool_calls": [{"index": index, "id": call_id, "function": {"name": name}}]}
            )
            for fragment in split_text(arguments):
                yield build_event(
                    {"tool_calls": [{"index": index, "function": {"arguments": fragment}}]}
                )
        reasons = {"stop": "tool_calls" if reply.calls else "stop", "refusal": "content_filter"}
        yield build_event({}, reasons.get(reply.finish, reply.finish))
        counts = {
            "prompt_tokens": usage.input_tokens,
            "completion_tokens": usage.output_tokens,
            "total_tokens": usage.total_tokens,
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        }
        yield {"choices": [], "usage": counts}
        yield "[DONE]"


class Responses(Dialect):
    def parse_request(self, body):
        blocks = [
            build_block("tool", json.dumps(tool), tool, name=tool["name"])
            for tool in body.get("tools", ())
        ]
        for item in body["input"]:
            blocks += self.parse_item(item)
        return blocks

    def parse_item(self, item):
        match item.get("type", "message"):
            case "reasoning":
                reject_unless("summary" in item, "a reasoning item needs its summary")
                reject_unless(
                    "encrypted_content" in item, f"Item with id '{item['id']}' not found."
                )
                text = "".join(part["text"] for part in item["summary"])
                yield build_block(
                    "thinking", text, item, id=item["id"], state=item["encrypted_content"]
                )
            case "function_call":
                call = {"id": item["call_id"], "name": item["name"], "state": item.get("id")}
                yield build_block("call", item["arguments"], item, **call)
            case "function_call_output":
                output = item["output"]
                text = output if isinstance(output, str) else output[0]["text"]
                yield build_block("result", text, item, id=item["call_id"])
            case "message":
                content, role = item["content"], item["role"]
                reject_unless(content, "a message is empty")
                for part in [{"text": content}] if isinstance(content, str) else content:
                    forbidden = "input_text" if role == "assistant" else "output_text"
                    reject_unless(part.get("type") != forbidden, f"{forbidden} in a {role} message")
                    kind = role if "text" in part else "media"
                    yield build_block(kind, part.get("text", ""), part, state=item.get("id"))

    def validate_state(self, blocks):
        for previous, block, following in zip(
            [None, *blocks], blocks, [*blocks[1:], None], strict=False
        ):
            if block.kind == "thinking":
                reject_unless(
                    block.state == compute_digest(block.id),
                    "The encrypted content could not be verified.",
                )
                reject_unless(
                    following and self.issued_state.get(following.state) == block.id,
                    f"Item '{block.id}' of type 'reasoning' was provided without its required "
                    "following item.",
                )
            elif block.state in self.issued_state:
                reject_unless(
                    previous.id == self.issued_state[block.state],
                    f"Item '{block.state}' was provided without its required 'reasoning' item.",
                )

    def get_max_tokens(self, body):
        return body["max_output_tokens"]

    def check_context_window(self, input_tokens, max_tokens, window):
        return input_tokens > window and self.build_error(
            "Your input exceeds the context window of this model. Please adjust your input and "
            "try again.",
            "context_length_exceeded",
        )

    def iter_items(self, reply, tag):
        if text := reply.thinking:
            item = {
                "type": "reasoning",
                "id": f"rs_{tag}",
                "encrypted_content": compute_digest(f"rs_{tag}"),
            }
            summary = [{"type": "summary_text", "text": text}]
            yield item, "reasoning_summary_text", text, {"summary": summary}
        if text := reply.text:
            item = {"type": "message", "id": f"msg_{tag}", "role": "assistant"}
            yield item, "output_text", text, {"content": [{"type": "output_text", "text": text}]}
        for index, (name, text) in enumerate(reply.calls):
            call_id = f"call_{tag}{index}".ljust(50, "r")  # too long for Chat Completions
            item = {
                "type": "function_call",
                "id": f"fc_{tag}{index}",
                "call_id": call_id,
                "name": name,
            }
            yield item, "function_call_arguments", text, {"arguments": text}

    def iter_events(self, reply, usage, tag):
        yield {"type": "response.created", "response": {"status": "in_progress"}}
        for index, (item, kind, text, final_fields) in enumerate(self.iter_items(reply, tag)):
            if index == 1 and reply.thinking:
                self.issued_state[item["id"]] = f"rs_{tag}"
            yield {"type": "response.output_item.added", "output_index": index, "item": item}
            for fragment in split_text(text):
                yield {"type": f"response.{kind}.delta", "output_index": index, "delta": fragment}
            yield {
                "type": "response.output_item.done",
                "output_index": index,
                "item": item | final_fields,
            }
        counts = {
            "input_tokens": usage.input_tokens,
            "output_tokens": usage.output_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        }
        reasons = {"stop": None, "length": "max_output_tokens", "refusal": "content_filter"}
        reason = reasons.get(reply.finish, reply.finish)
        status = "incomplete" if reason else "completed"
        response = {"status": status, "incomplete_details": reason and {"reason": reason}}
        yield {"type": f"response.{status}", "response": response | {"usage": counts}}


class Anthropic(Dialect):
    CALL_ID_PATTERN = r"[a-zA-Z0-9_-]+"

    def parse_request(self, body):
        blocks = [
            build_block("tool", json.dumps(tool | {"cache_control": 0}), tool, name=tool["name"])
            for tool in body.get("tools", ())
        ]
        blocks += [build_block("system", part["text"], part) for part in body.get("system", ())]
        for message in body["messages"]:
            reject_unless(message["content"], "messages must have non-empty content")
            blocks += [self.parse_part(part, message["role"]) for part in message["content"]]
        reject_unless(
            sum(block.has_cache_marker for block in blocks) <= 4,
            "A maximum of 4 blocks with cache_control",
        )
        reject_unless(
            body["messages"][-1]["role"] == "user", "This model does not support prefill."
        )
        if budget := body.get("thinking", {}).get("budget_tokens"):
            reject_unless(1024 <= budget < body.get("max_tokens", budget + 1), "bad budget_tokens")
            kinds = [block.kind for block in blocks]
            reject_unless(
                kinds[-1] != "result" or "thinking" in kinds,
                "Expected `thinking` or `redacted_thinking`, but found `tool_use`.",
            )
        return blocks

    def parse_part(self, part, role):
        match part["type"], role:
            case "text", _:
                reject_unless(
                    part["text"].strip(), "text content blocks must contain non-whitespace text"
                )
                return build_block(role, part["text"], part)
            case "thinking", "assistant":
                reject_unless("cache_control" not in part, "thinking cannot have cache_control")
                return build_block("thinking", part["thinking"], part, state=part["signature"])
            case "tool_use", "assistant":
                return build_block(
                    "call", json.dumps(part["input"]), part, id=part["id"], name=part["name"]
                )
            case "tool_result", "user":
                return build_block(
                    "result", part["content"][0]["text"], part, id=part["tool_use_id"]
                )
            case "image" | "document", "user":
                return build_block("media", "", part)
        raise RequestRejectedError(f"a {part['type']} block is not valid in a {role} message")

    def validate_state(self, blocks):
        """Check each thinking block against its prefix. Only the oldest ones may be omitted."""
        chain, last_signature = "", None
        for block in blocks:
            if block.kind != "thinking":
                chain = compute_digest(chain, block.serialized)
                continue
            reject_unless(
                block.state in self.issued_state, "Invalid `signature` in `thinking` block"
            )
            text, expected_chain, previous_signature = self.issued_state[block.state]
            reject_unless(block.text == text, "`thinking` blocks cannot be modified")
            reject_unless(
                chain == expected_chain and last_signature in (None, previous_signature),
                "Invalid `signature` in `thinking` block. The block is bound to a different "
                "conversation.",
            )
            last_signature = block.state
        self.next_binding = (chain, last_signature)

    def get_max_tokens(self, body):
        return body["max_tokens"]

    def build_error(self, message):
        return {"type": "error", "error": {"type": "invalid_request_error", "message": message}}

    def check_context_window(self, input_tokens, max_tokens, window):
        return input_tokens > window and self.build_error(
            f"prompt is too long: {input_tokens} tokens > {window} maximum"
        )

    def iter_contents(self, reply, tag):
        if text := reply.thinking:
            self.issued_state[f"sig_{tag}"] = (text, *self.next_binding)
            deltas = [
                {"type": "thinking_delta", "thinking": fragment} for fragment in split_text(text)
            ]
            deltas.append({"type": "signature_delta", "signature": f"sig_{tag}"})
            yield {"type": "thinking", "thinking": "", "signature": ""}, deltas
        if text := reply.text:
            deltas = [{"type": "text_delta", "text": fragment} for fragment in split_text(text)]
            yield {"type": "text", "text": ""}, deltas
        for index, (name, text) in enumerate(reply.calls):
            deltas = [
                {"type": "input_json_delta", "partial_json": fragment}
                for fragment in split_text(text)
            ]
            yield (
                {"type": "tool_use", "id": f"toolu_{tag}{index}", "name": name, "input": {}},
                deltas,
            )

    def iter_events(self, reply, usage, tag):
        counts = {
            "input_tokens": usage.input_tokens - usage.cache_read_tokens - usage.cache_write_tokens,
            "cache_read_input_tokens": usage.cache_read_tokens,
            "cache_creation_input_tokens": usage.cache_write_tokens,
            "output_tokens": 1,
        }
        yield {"type": "message_start", "message": {"role": "assistant", "usage": counts}}
        for index, (start, deltas) in enumerate(self.iter_contents(reply, tag)):
            yield {"type": "content_block_start", "index": index, "content_block": start}
            yield {"type": "ping"}
            yield from (
                {"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas
            )
            yield {"type": "content_block_stop", "index": index}
        reasons = {"stop": "tool_use" if reply.calls else "end_turn", "length": "max_tokens"}
        delta = {"stop_reason": reasons.get(reply.finish, reply.finish)}
        counts = counts | {
            "output_tokens": usage.output_tokens,
            "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
        }
        yield {"type": "message_delta", "delta": delta, "usage": counts}
        yield {"type": "message_stop"}


class Gemini(Dialect):
    """Gemini 3's rules: the first call of each turn must include its signature."""

    CALL_ID_PATTERN = r".+"
    PLACEHOLDER_SIGNATURE = b64encode(b"skip_thought_signature_validator").decode()

    def parse_request(self, body):
        declarations = [
            declaration
            for tool in body.get("tools", ())
            for declaration in tool["functionDeclarations"]
        ]
        blocks = [
            build_block("tool", json.dumps(declaration), declaration, name=declaration["name"])
            for declaration in declarations
        ]
        for block in blocks:
            forbidden = re.search(r'"(\$ref|\$defs|const|allOf|oneOf)":|"type": \[', block.text)
            reject_unless(not forbidden, f"Invalid JSON payload in the schema of {block.name}")
        system = body.get("systemInstruction", {"parts": ()})["parts"]
        blocks += [build_block("system", part["text"], part) for part in system]
        role, call_count = None, 0
        for content in body["contents"]:
            reject_unless(content["parts"], "contents.parts must not be empty")
            turn = [self.parse_part(part, content["role"]) for part in content["parts"]]
            result_count = sum(block.kind == "result" for block in turn)
            reject_unless(
                result_count == call_count,
                "a turn needs as many function responses as there were calls",
            )
            if call_count := sum(block.kind == "call" for block in turn):
                reject_unless(role == "user", "a function call turn must come after a user turn")
            role = content["role"]
            blocks += turn
        return blocks

    def parse_part(self, part, role):
        reject_unless(role in ("user", "model"), f"{role} is not a role")
        state = part.get("thoughtSignature")
        if call := part.get("functionCall"):
            text = json.dumps(call["args"])
            return build_block("call", text, part, id=call["id"], name=call["name"], state=state)
        if result := part.get("functionResponse"):
            [text] = result["response"].values()
            return build_block("result", text, part, id=result["id"])
        if "inlineData" in part:
            return build_block("media", "", part)
        reject_unless(part["text"] or state, "a text part is empty")
        kind = "thinking" if part.get("thought") else "user" if role == "user" else "assistant"
        return build_block(kind, part["text"], part, state=state)

    def validate_state(self, blocks):
        valid_signatures = {None, self.PLACEHOLDER_SIGNATURE, *self.issued_state.values()}
        reject_unless(
            all(block.state in valid_signatures for block in blocks), "Corrupted thought signature."
        )
        for kind, (first, *_) in groupby(blocks, lambda block: block.kind):
            if kind == "call":
                expected_signature = self.issued_state.get(first.id, self.PLACEHOLDER_SIGNATURE)
                reject_unless(
                    first.state == expected_signature,
                    "Function call is missing a thought_signature.",
                )

    def are_tools_allowed(self, body):
        mode = body.get("toolConfig", {}).get("functionCallingConfig", {}).get("mode")
        return "tools" in body and mode != "NONE"

    def get_max_tokens(self, body):
        return body["generationConfig"]["maxOutputTokens"]

    def build_error(self, message):
        return {"error": {"code": 400, "message": message, "status": "INVALID_ARGUMENT"}}

    def check_context_window(self, input_tokens, max_tokens, window):
        return input_tokens > window and self.build_error(
            f"The input token count ({input_tokens}) exceeds the maximum number of tokens allowed "
            f"({window})."
        )

    def iter_events(self, reply, usage, tag):
        def build_event(parts, counts=None, **finish_fields):
            candidate = {"content": {"role": "model", "parts": parts}, **finish_fields}
            counts = {"promptTokenCount": usage.input_tokens, **(counts or {})}
            return {"candidates": [candidate], "usageMetadata": counts}

        yield from (
            build_event([{"text": fragment, "thought": True}])
            for fragment in split_text(reply.thinking)
        )
        yield from (build_event([{"text": fragment}]) for fragment in split_text(reply.text))
        for index, (name, text) in enumerate(reply.calls if reply.finish != "length" else ()):
            part = {
                "functionCall": {"id": f"g/{tag}{index}", "name": name, "args": json.loads(text)}
            }
            if index == 0:
                part["thoughtSignature"] = self.issued_state[f"g/{tag}0"] = compute_digest(tag)
            yield build_event([part])
        counts = {
            "candidatesTokenCount": usage.output_tokens - usage.reasoning_tokens,
            "thoughtsTokenCount": usage.reasoning_tokens,
        }
        reasons = {"stop": "STOP", "length": "MAX_TOKENS", "refusal": "SAFETY"}
        yield build_event(
            [{"text": ""}], counts, finishReason=reasons.get(reply.finish, reply.finish)
        )


DIALECTS = {
    "openai-chat": Chat,
    "openai-responses": Responses,
    "anthropic": Anthropic,
    "gemini": Gemini,
}
