"""Encoders of one reply in the ways that servers split, repeat and restate tool calls.

An encoder takes the calls, a random generator and one value for each of its `OPTIONS`, and returns
the events of the stream. `early_stop` puts a finish reason between the text and the calls.
"""

import json
from dataclasses import dataclass
from itertools import accumulate, pairwise

TEXT = "Je vérifie."


@dataclass(frozen=True)
class Call:
    name: str
    arguments: dict


def split_text(text, rng, max_count=5):
    offsets = rng.sample(range(1, len(text)), min(len(text) - 1, rng.randint(1, max_count - 1)))
    return [text[start:end] for start, end in pairwise([0, *sorted(offsets), len(text)])]


def dump_arguments(call, rng):
    separators = rng.choice([(",", ":"), (", ", ": ")])
    return json.dumps(call.arguments, ensure_ascii=rng.random() < 0.3, separators=separators)


def interleave_sequences(sequences, rng):
    """Merge `sequences` randomly. Their first items keep their order."""
    merged, queues = [sequence[0] for sequence in sequences], [s[1:] for s in sequences]
    while queues := [queue for queue in queues if queue]:
        merged.append(rng.choice(queues).pop(0))
    return merged


def concatenate_sequences(sequences, rng):
    return [item for sequence in sequences for item in sequence]


ARGUMENT_ENCODINGS = {
    "whole": lambda text, rng: [text],
    "fragments": split_text,
    "characters": lambda text, rng: list(text),
    "cumulative": lambda text, rng: list(accumulate(split_text(text, rng))),
    "placeholder": lambda text, rng: ["{}", *split_text(text, rng)],
    "trailing placeholder": lambda text, rng: [*split_text(text, rng), "{}"],
    "restated": lambda text, rng: [*split_text(text, rng), text],
    "fragments twice": lambda text, rng: [*split_text(text, rng), *split_text(text, rng)],
    "restarted": lambda text, rng: [text[: len(text) // 2], text],
}
ORDERS = {"sequential": concatenate_sequences, "interleaved": interleave_sequences}


def build_chat_deltas(number, call, rng, options):
    fragments = ARGUMENT_ENCODINGS[options["arguments"]](dump_arguments(call, rng), rng)
    functions = [{"arguments": fragment} for fragment in fragments]
    name_fragments = [call.name[:2], call.name[2:]]
    match options["name"]:
        case "header":
            functions.insert(0, {"name": call.name, "arguments": ""})
        case "first":
            functions[0]["name"] = call.name
        case "repeated":
            functions = [function | {"name": call.name} for function in functions]
        case "late":
            functions.append({"name": call.name})
        case "fragments":
            functions[:0] = [{"name": fragment} for fragment in name_fragments]
        case "late fragments":
            functions += [{"name": fragment} for fragment in name_fragments]
        case "cumulative":
            functions[:0] = [{"name": prefix} for prefix in accumulate(name_fragments)]
    deltas = []
    for position, function in enumerate(functions):
        call_id = {
            "first": None if position else f"id{number}",
            "repeated": f"id{number}",
            "late": f"id{number}" if position == len(functions) - 1 else None,
            "changing": f"id{number}-{position}",
            "none": None,
        }[options["id"]]
        index = {"distinct": number, "constant": 0, "none": None}[options["index"]]
        deltas.append({"index": index, "id": call_id, "function": function})
    return deltas


def encode_chat(calls, rng, options):
    def build_event(delta, **fields):
        return {"choices": [{"delta": delta, **fields}]}

    sequences = [build_chat_deltas(*numbered, rng, options) for numbered in enumerate(calls)]
    deltas = ORDERS[options["order"]](sequences, rng)
    whole_calls = [
        {
            "id": next((delta["id"] for delta in sequence if delta["id"]), None),
            "function": {"name": call.name, "arguments": dump_arguments(call, rng)},
        }
        for call, sequence in zip(calls, sequences, strict=True)
    ]
    final_fields = {}
    match options["restatement"]:
        case "same index":
            deltas += [
                c | {"index": s[0]["index"]} for c, s in zip(whole_calls, sequences, strict=True)
            ]
        case "new index":
            deltas += [call | {"index": 10 + n} for n, call in enumerate(whole_calls)]
        case "message":
            final_fields["message"] = {"content": TEXT, "tool_calls": whole_calls}
    return [
        build_event({"content": TEXT}, finish_reason="stop" if options["early_stop"] else None),
        *(build_event({"tool_calls": [delta]}) for delta in deltas),
        build_event({}, finish_reason="tool_calls", **final_fields),
    ]


def is_chat_encoding_decodable(options):
    """Exclude the encodings that do not show which call a delta belongs to."""
    has_index, id_option = options["index"] == "distinct", options["id"]
    if options["restatement"] == "new index" and id_option == "none":
        return False
    if id_option == "changing":  # A new id with a name and a whole object is a new call.
        is_named_once = options["name"] in ("header", "first", "late")
        return has_index and (is_named_once or is_plain_repetition(options))
    is_name_first, is_sequential = "late" not in options["name"], options["order"] == "sequential"
    if id_option == "repeated":
        return has_index or is_name_first or is_sequential
    return has_index or (is_sequential and is_name_first and id_option != "late")


def is_plain_repetition(options):
    return options["name"] == "repeated" and options["arguments"] == "characters"


def encode_responses(calls, rng, options):
    def build_event(event_type, number, **fields):
        index = {"distinct": number + 1, "constant": 0, "none": None}[options["index"]]
        address = {"output_index": index, "item_id": get_item_id(number)}
        address = {name: value for name, value in address.items() if value is not None}
        return {"type": f"response.{event_type}", **address, **fields}

    def get_item_id(number):
        item_ids = {"stable": f"fc{number}", "changing": f"fc{rng.random()}", "none": None}
        return item_ids[options["item_id"]]

    def build_item(number, arguments, id_prefix="id"):
        fields = {"name": calls[number].name, "arguments": arguments, "id": get_item_id(number)}
        return {"type": "function_call", "call_id": f"{id_prefix}{number}", **fields}

    texts, sequences = [dump_arguments(call, rng) for call in calls], []
    for number, text in enumerate(texts):
        source = options["source"]
        fragments = ARGUMENT_ENCODINGS[options["arguments"]](text, rng)
        if source != "deltas":
            fragments = rng.choice([[], ["{}"], [text[: len(text) // 3]]])
        item = build_item(number, text if source == "added" else "")
        if options["late_name"] and source in ("item", "final"):
            item["name"] = ""
        events = [build_event("output_item.added", number, item=item)]
        if source != "added":
            events += [
                build_event("function_call_arguments.delta", number, delta=fragment)
                for fragment in fragments
            ]
        is_restated = options["restatement"] != "none" and source != "final"
        if source == "arguments" or is_restated:
            events.append(build_event("function_call_arguments.done", number, arguments=text))
        if source == "item" or is_restated:
            done = build_event("output_item.done", number, item=build_item(number, text))
            events += [done] * (2 if options["restatement"] == "twice" else 1)
        sequences.append(events)
    id_prefix = "other" if options["final"] == "other ids" else "id"
    output = [build_item(n, text, id_prefix) for n, text in enumerate(texts)]
    match options["final"]:
        case "empty" if options["source"] != "final":
            output = []
        case "reversed":
            output.reverse()
        case "unannounced call":
            del sequences[rng.randrange(len(sequences))]
    return [
        {"type": "response.output_text.delta", "output_index": 0, "delta": TEXT},
        *ORDERS[options["order"]](sequences, rng),
        {"type": "response.completed", "response": {"status": "completed", "output": output}},
    ]


def is_responses_encoding_decodable(options):
    has_address = options["index"] == "distinct" or options["item_id"] == "stable"
    return has_address or options["order"] == "sequential"


def encode_anthropic(calls, rng, options):
    def build_block_events(number, index):
        call, source = calls[number], options["source"]
        block = {"type": "tool_use", "id": f"id{number}", "name": call.name}
        block["input"] = {} if source == "deltas" else call.arguments
        fragments = ARGUMENT_ENCODINGS[options["arguments"]](dump_arguments(call, rng), rng)
        deltas = [{"type": "input_json_delta", "partial_json": text} for text in fragments]
        start = {"type": "content_block_start", "index": index, "content_block": block}
        return [
            *[start] * (2 if options["restatement"] == "start" else 1),
            *(
                {"type": "content_block_delta", "index": index, "delta": delta}
                for delta in (() if source == "start" else deltas)
            ),
            {"type": "content_block_stop", "index": index},
        ]

    indexes = [n + 1 if options["index"] == "distinct" else 0 for n in range(len(calls))]
    sequences = [build_block_events(*numbered) for numbered in enumerate(indexes)]
    events = ORDERS[options["order"]](sequences, rng)
    if options["restatement"] in ("same index", "new index"):
        offset = 10 if options["restatement"] == "new index" else 0
        events += concatenate_sequences(
            [build_block_events(n, index + offset) for n, index in enumerate(indexes)], rng
        )
    text_block = {"type": "text", "text": TEXT}
    stop = {"type": "message_delta", "delta": {"stop_reason": "tool_use"}}
    return [
        {"type": "content_block_start", "index": 0, "content_block": text_block},
        *[stop] * options["early_stop"],
        *events,
        stop,
    ]


def is_anthropic_encoding_decodable(options):
    return options["index"] == "distinct" or options["order"] == "sequential"


def iter_partial_arguments(value, path, rng):
    if isinstance(value, dict):
        for key, item in value.items():
            segment = f".{key}" if key.isidentifier() else f"['{key}']"
            yield from iter_partial_arguments(item, path + segment, rng)
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from iter_partial_arguments(item, f"{path}[{index}]", rng)
    elif isinstance(value, str):
        for fragment in split_text(value, rng):
            yield {"jsonPath": path, "stringValue": fragment, "willContinue": True}
        yield {"jsonPath": path, "stringValue": ""}
    elif value is None:
        yield {"jsonPath": path, "nullValue": "NULL_VALUE"}
    else:
        yield {"jsonPath": path, "boolValue" if isinstance(value, bool) else "numberValue": value}


def encode_gemini(calls, rng, options):
    def build_event(*parts, finish_reason=None):
        return {"candidates": [{"content": {"parts": parts}, "finishReason": finish_reason}]}

    def build_call_parts(number, encoding, has_id):
        call = calls[number]
        header = {"name": call.name} | ({"id": f"id{number}"} if has_id else {})
        whole = header | {"args": call.arguments}
        entries = iter_partial_arguments(call.arguments, "$", rng)
        items = list(call.arguments.items())
        functions = {
            "whole": [whole],
            "late arguments": [header, whole],
            "nameless arguments": [header, {"args": call.arguments}],
            "late name": [{"id": header.get("id"), "args": call.arguments}, header],
            "cumulative": [header | {"args": dict(items[:n])} for n in range(len(items) + 1)],
            "partial": [
                header | {"willContinue": True},
                *({"partialArgs": [entry], "willContinue": True} for entry in entries),
                {},
            ],
        }[encoding]
        return [{"functionCall": function} for function in functions]

    numbers, id_option = range(len(calls)), options["id"]
    parts = concatenate_sequences(
        [build_call_parts(n, options["arguments"], id_option == "all") for n in numbers], rng
    )
    events = [build_event(*parts)] if options["is_one_event"] else [*map(build_event, parts)]
    encoding = "partial" if options["restatement"] == "partial" else "whole"
    restated = concatenate_sequences(
        [build_call_parts(n, encoding, id_option != "none") for n in numbers], rng
    )
    if options["restatement"] in ("separate events", "partial"):
        events += map(build_event, restated)
    return [
        build_event({"text": TEXT}, finish_reason="STOP" if options["early_stop"] else None),
        *events,
        build_event(*restated * (options["restatement"] == "final event"), finish_reason="STOP"),
    ]


def is_gemini_encoding_decodable(options):
    return options["arguments"] not in ("cumulative", "late name") or options["id"] == "all"


ENCODERS = {
    "openai-chat": (encode_chat, is_chat_encoding_decodable),
    "openai-responses": (encode_responses, is_responses_encoding_decodable),
    "anthropic": (encode_anthropic, is_anthropic_encoding_decodable),
    "gemini": (encode_gemini, is_gemini_encoding_decodable),
}
_COMMON_OPTIONS = {"arguments": [*ARGUMENT_ENCODINGS], "order": [*ORDERS]}
OPTIONS = {
    "openai-chat": {
        **_COMMON_OPTIONS,
        "name": [
            "header",
            "first",
            "repeated",
            "late",
            "fragments",
            "late fragments",
            "cumulative",
        ],
        "id": ["first", "repeated", "late", "changing", "none"],
        "index": ["distinct", "constant", "none"],
        "restatement": ["none", "same index", "new index", "message"],
        "early_stop": [False, True],
    },
    "openai-responses": {
        **_COMMON_OPTIONS,
        "source": ["deltas", "added", "arguments", "item", "final"],
        "index": ["distinct", "constant", "none"],
        "item_id": ["stable", "changing", "none"],
        "late_name": [False, True],
        "restatement": ["none", "once", "twice"],
        "final": ["empty", "same", "reversed", "other ids", "unannounced call"],
    },
    "anthropic": {
        **_COMMON_OPTIONS,
        "source": ["deltas", "start", "both"],
        "index": ["distinct", "constant"],
        "restatement": ["none", "start", "same index", "new index"],
        "early_stop": [False, True],
    },
    "gemini": {
        "arguments": [
            "whole",
            "late arguments",
            "nameless arguments",
            "late name",
            "cumulative",
            "partial",
        ],
        "id": ["all", "late", "none"],
        "is_one_event": [False, True],
        "restatement": ["none", "separate events", "final event", "partial"],
        "early_stop": [False, True],
    },
}
