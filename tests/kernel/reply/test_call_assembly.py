"""Assembly of tool calls that a stream splits, repeats or restates."""

import itertools
import json
import random

import pytest

from agentloop.provider import CallChunk, Finish, TextChunk
from agentloop.reply.accumulator import Accumulator

ARGUMENTS = '{"to": {"to": "é}{"}, "n": [{}, {"a": 1}]}'
COMPACT = json.dumps(json.loads(ARGUMENTS), separators=(",", ":"), sort_keys=True)


def accumulate_chunks(*chunks):
    reply = Accumulator()
    for chunk in chunks:
        reply.add_chunk(chunk)
    return reply


def list_calls(*chunks, finish="stop"):
    """Return each call's name and its parsed arguments, or `None` if they are not valid JSON."""
    calls = []
    for call in accumulate_chunks(*chunks, Finish(finish)).build_message().calls:
        try:
            calls.append((call.name, json.loads(call.arguments or "{}")))
        except ValueError:
            calls.append((call.name, None))
    return calls


def build_chunks(*fragments, slot=0, id="a", name="send"):
    return [CallChunk("", slot, id=id, name=name), *(CallChunk(text, slot) for text in fragments)]


def split_randomly(text, rng):
    offsets = [0, *sorted(rng.sample(range(1, len(text)), rng.randint(0, 8))), len(text)]
    return [text[start:end] for start, end in itertools.pairwise(offsets)]


def test_any_sequence_of_statements_gives_the_whole_arguments():
    rng = random.Random(0)
    for _ in range(2000):
        fragments = [rng.choice(["", "{}", "null", '""', " { } "])]
        is_cumulative = rng.random() < 0.5
        for text in rng.choices([ARGUMENTS, COMPACT], k=rng.randint(1, 3)):
            parts = split_randomly(text, rng)
            fragments += [
                "".join(parts[: i + 1]) if is_cumulative else p for i, p in enumerate(parts)
            ]
        ((_, arguments),) = list_calls(*build_chunks(*fragments, rng.choice(["", "{}"])))
        assert arguments == json.loads(ARGUMENTS), fragments


@pytest.mark.parametrize(
    ("fragments", "expected"),
    [
        (['{"a":', '{"a":1}', "}"], {"a": {"a": 1}}),
        (['{"a":1}{"a"', ": 1}"], {"a": 1}),
        (["{}", "{}"], {}),
        ([json.dumps('{"a": 1}')], {"a": 1}),
        ([json.dumps('{"a": ')], '{"a": '),
        (['{"a":"\ud83d', '\ude42\ud800"}'], {"a": "\U0001f642\ufffd"}),
        (['{"a":"\\ud800"}'] * 2, {"a": "\ufffd"}),
        (['{"a":1}', '{"a":2}'], None),
        (['{"a":1}', '{"a":1,"b":2}'], None),
        (['{"a":1}', '{"a":true}'], None),
        (["{}", '{"a":'], None),
        (['{"a":1}', '{"a'], None),
        (['{"x":', '{"a":1}'], None),
        (['{"a":1}', "[1]"], None),
        (["{}", "[" * 100_000], None),
        (['{"a":"', *["{}"] * 200], None),
    ],
)
def test_statements_in_one_slot_are_resolved_only_if_they_agree(fragments, expected):
    assert list_calls(*build_chunks(*fragments)) == [("send", expected)]


def test_truncated_nested_object_is_not_mistaken_for_a_restatement():
    assert list_calls(*build_chunks('{"a":', '{"a":1}'), finish="length") == [("send", None)]


@pytest.mark.parametrize(
    ("fragments", "snapshot", "expected"),
    [
        (['{"a"'], '{"a": 1}', {"a": 1}),
        (['{"b": 2}'], '{"a": 1}', {"a": 1}),
        (['{"a": 1}'], "{}", {"a": 1}),
        (['{"a": 1}'], '{"a"', {"a": 1}),
    ],
)
def test_snapshot_replaces_fragments_unless_it_has_less_content(fragments, snapshot, expected):
    chunks = [*build_chunks(*fragments), CallChunk(snapshot, is_snapshot=True)]
    assert list_calls(*chunks) == [("send", expected)]


@pytest.mark.parametrize(
    "names", [["send_", "email"], ["send_email"] * 2, ["send", "send_email"], [None, "send_email"]]
)
def test_name_is_assembled(names):
    assert list_calls(*(CallChunk("", name=name) for name in names)) == [("send_email", {})]


def test_fragments_with_a_new_id_each_form_one_call():
    chunks = [
        CallChunk("", id="a", name="send"),
        CallChunk('{"a"', id="b"),
        CallChunk(":1}", id="c"),
    ]
    assert list_calls(*chunks) == [("send", {"a": 1})]


A, B = ("send", {"a": 1}), ("send", {"b": 2})


@pytest.mark.parametrize(
    ("statements", "expected"),
    [
        ([("x", "send", '{"a":1}'), ("x", "send", '{"a": 1}')], [A]),
        ([("x", "send", ""), ("x", "send", '{"a":1}')], [A]),
        ([("x", "send", '{"a":1}'), ("x", "send", "{}")], [A]),
        ([("x", "send", '{"a"'), ("y", "send", '{"b":2}'), ("x", "", ":1}")], [A, B]),
        ([("x", "", '{"a":1}'), ("x", "send", "")], [A]),
        ([("x", "send", ""), ("", "", '{"a":1}')], [A]),
        ([("x", "send", "{}"), ("", "", '{"a":')], [("send", None)]),
        ([("x", "send", '{"a":1}'), ("x", "send", '{"b":2}'), ("x", "send", '{"a":1}')], [A, B]),
        ([("x", "send", '{"a":1}'), ("x", "other", "")], [A, ("other", {})]),
        ([("x", "send", ""), ("", "send", '{"a":1}')], [A]),
        ([("x", "send", "{}"), ("", "send", '{"a":1}')], [("send", {}), A]),
        ([("x", "send", '{"a":1}'), ("x", "send", '{"a":1,"b":2}')], [("send", {"a": 1, "b": 2})]),
        ([("x", "send", '{"a":1,"b":2}'), ("x", "send", '{"a":1}')], [("send", {"a": 1, "b": 2})]),
        ([("x", "send", '{"a":1}'), ("x", "send", '{"b"')], [A, ("send", None)]),
        ([("x", "send", '{"a":1}'), ("y", "send", '{"a":1}')], [A, A]),
        ([("", "send", '{"a":1}'), ("", "send", '{"a":1}')], [A, A]),
    ],
)
def test_statements_in_different_slots_are_merged_by_id(statements, expected):
    chunks = [CallChunk(text, i, id=id, name=name) for i, (id, name, text) in enumerate(statements)]
    assert list_calls(TextChunk("Sending."), *chunks) == expected


@pytest.mark.parametrize(
    ("late_chunks", "expected_finish"),
    [
        ([TextChunk(" More")], None),
        ([TextChunk("\n")], "stop"),
        ([TextChunk(" More"), Finish()], "stop"),
        ([CallChunk('{"a": 1}')], "stop"),
        ([CallChunk('{"a"'), CallChunk(": 1}")], "stop"),
        ([CallChunk("", 1, id="b", name="pay")], None),
        ([CallChunk("", 1, id="b", name="pay"), Finish(), CallChunk("{", 1)], None),
        ([Finish("length"), TextChunk("More")], "length"),
    ],
)
def test_finish_reason_counts_only_for_the_content_before_it(late_chunks, expected_finish):
    reply = accumulate_chunks(TextChunk("Hi."), *build_chunks('{"a":1}'), Finish(), *late_chunks)
    assert reply.finish == expected_finish
