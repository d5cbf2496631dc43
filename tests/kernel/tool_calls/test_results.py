"""Converting a tool's return value to a tool result."""

import sqlite3
from collections import UserString
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from datetime import date, datetime
from decimal import Decimal
from enum import StrEnum
from ipaddress import IPv4Network
from itertools import count
from types import MappingProxyType, SimpleNamespace
from typing import Any

import numpy as np
import pytest
from pydantic import BaseModel, Field, SecretStr

from agentloop import Media, Message, Tool, ToolContext, tool
from agentloop.kernel.tool_calls import return_values
from agentloop.messages import ToolResult
from agentloop.testing import call, fake_tool
from tests.kernel.support import get_statuses, run_script

PNG = Media.from_bytes(b"not really a picture", "image/png")


class Point(BaseModel):
    x: int


class Holder(BaseModel):
    value: Any


@dataclass
class Page:
    image: Media


class RecordId:
    def __str__(self):
        return "id-42"


class PolarsFrame:
    def to_dicts(self):
        return [{"n": 1}]


class MissingTime(datetime):
    """Like `pandas.NaT`, it is a datetime whose fields are not integers."""

    year = float("nan")

    def __str__(self):
        return "NaT"


class PandasSeries:
    index = None

    def __init__(self, *labels):
        self.index = SimpleNamespace(is_unique=len(set(labels)) == len(labels))
        self.items = lambda: [(label, n) for n, label in enumerate(labels)]

    def to_dict(self):
        return dict(self.items())


class Account(BaseModel):
    password_hash: str = Field(exclude=True)
    avatar: bytes


class AttributeDict(dict):
    __getattr__ = dict.__getitem__


class PandasFrame:
    index = columns = ()

    def to_dict(self, orient):
        return {"data": [[np.int64(1), MissingTime(1, 1, 1)]]} if orient == "split" else None


CIRCULAR = []
CIRCULAR.append(CIRCULAR)
ZIP_FIELDS = {"media_type": "zip", "data": "AA", "type": "media"}
with closing(sqlite3.connect(":memory:")) as connection:
    connection.row_factory = sqlite3.Row
    ROW = connection.execute("SELECT 1 AS n").fetchone()


class Color(StrEnum):
    RED = "red"


@pytest.mark.parametrize(
    ("value", "expected_status", "expected_text", "expected_media"),
    [
        ("", "ok", "(no output)", ()),
        (None, "ok", "(no output)", ()),
        (0, "ok", "0", ()),
        (Color.RED, "ok", "red", ()),
        ([Point(x=1), float("nan"), "é"], "ok", '[{"x":1},"NaN","é"]', ()),
        (PNG, "ok", "(attached)", (PNG,)),
        (["A chart:", PNG], "ok", "A chart:", (PNG,)),
        (MappingProxyType({"a\ud800": {1: 2}.keys()}), "ok", '{"a\ufffd": [1]}', ()),
        (object(), "ok", '"<object object>"', ()),
        ({"id": RecordId(), "total": np.int64(7)}, "ok", '{"id":"id-42","total":7}', ()),
        (np.array([[1.5, np.nan]]), "ok", '[[1.5,"NaN"]]', ()),
        (
            {np.int64(1): np.bool_(True), (2, "b"): np.longdouble(2)},
            "ok",
            '{"1":true,"2,b":"2.0"}',
            (),
        ),
        ([b"text", b"\xff\xfe", {3}], "ok", '["text","[2 bytes of binary data]",[3]]', ()),
        ([date(2027, 1, 8), Decimal("1.10"), Color.RED], "ok", '["2027-01-08","1.10","red"]', ()),
        ([IPv4Network("10.0.0.0/8"), SecretStr("x")], "ok", '["10.0.0.0/8","**********"]', ()),
        (Holder(value=RecordId()), "ok", '{"value":"id-42"}', ()),
        (Holder(value=np.arange(2)), "ok", '{"value":[0,1]}', ()),
        (Holder(value=b"\xff"), "ok", '{"value":"[1 bytes of binary data]"}', ()),
        (CIRCULAR, "ok", '["[repeated or too deeply nested]"]', ()),
        ([PolarsFrame(), PandasFrame()], "ok", '[[{"n":1}],{"data":[[1,"NaT"]]}]', ()),
        (
            [PandasSeries("a", "b"), PandasSeries("a", "a")],
            "ok",
            '[{"a":0,"b":1},[["a",0],["a",1]]]',
            (),
        ),
        (np.array(["2024-01-01"], "datetime64[ns]"), "ok", '["2024-01-01T00:00:00.000000000"]', ()),
        ({date(2027, 1, 8): UserString("hi")}, "ok", '{"2027-01-08":"hi"}', ()),
        (
            Account(password_hash="x", avatar=b"\xff"),
            "ok",
            '{"avatar":"[1 bytes of binary data]"}',
            (),
        ),
        ([AttributeDict(n=1)], "ok", '[{"n":1}]', ()),
        (ROW, "ok", '{"n":1}', ()),
        (
            {"page": [{"shot": PNG}]},
            "ok",
            '{"page":[{"shot":"[attachment 1: image/png]"}]}',
            (PNG,),
        ),
        (Holder(value=[PNG]), "ok", '{"value":["[attachment 1: image/png]"]}', (PNG,)),
        ([PNG, Page(PNG)], "ok", '{"image":"[attachment 2: image/png]"}', (PNG, PNG)),
        (ZIP_FIELDS, "ok", '{"media_type":"zip","data":"AA","type":"media"}', ()),
    ],
)
async def test_return_value_is_converted_to_text_and_media(
    value, expected_status, expected_text, expected_media
):
    harness = await run_script([call("work"), "Done."], tools=[fake_tool("work", value)])
    (result,) = harness.requests[1].messages[-1].results
    assert result.status == expected_status
    assert result.text == expected_text
    assert result.media == expected_media


async def test_each_object_of_a_cyclic_graph_is_converted_once():
    people = [{"number": number, "color": Color.RED} for number in range(30)]
    for person in people:
        person["friends"] = list(people)
    harness = await run_script([call("work"), "Done."], tools=[fake_tool("work", people[0])])
    text = harness.result.receipts[0].result
    assert (text.count('"number"'), text.count('"red"')) == (30, 30)


async def test_artifact_can_contain_numpy_values():
    @tool
    async def count_rows(context: ToolContext[None]) -> None:
        context.emit("count", {"rows": np.int64(3)})

    harness = await run_script([call("count_rows"), "Done."], tools=[count_rows])
    assert harness.result.artifacts[0].content == {"rows": 3}


async def test_oversized_image_is_rejected():
    @tool
    async def screenshot() -> Media:
        return Media.from_bytes(bytes(6 << 20), "image/png")

    (receipt,) = (
        await run_script([call("screenshot"), "Done."], tools=[screenshot])
    ).result.receipts
    assert (receipt.status, "5,242,880" in receipt.result) == ("error", True)


async def test_unprintable_result_and_unprintable_exception_are_errors():
    class Unprintable:
        __str__ = None

    class UnprintableError(Exception):
        __str__ = None

    tools = [
        fake_tool("read", Unprintable(), read_only=True),
        fake_tool("fail", UnprintableError()),
    ]
    harness = await run_script([[call("read"), call("fail")], "Done."], tools=tools)
    assert get_statuses(harness.result) == ["error"] * 2


async def run_returning(create_value, is_async):
    """Return the receipt of a writing tool that returns `create_value()`."""

    async def return_value():
        return create_value()

    work = Tool("work", "", {}, return_value if is_async else create_value)
    return (await run_script([call("work"), "Done."], tools=[work])).result.receipts[0]


async def send_email():
    return "Sent."


async def return_coroutine():
    return send_email()


async def iter_rows():
    yield 1
    yield np.int8(2)


class LazyQuery:
    def __await__(self):
        return send_email().__await__()


def submit_to_thread():
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(str, "Sent.")


@pytest.mark.threads
@pytest.mark.parametrize("is_async", [True, False])
@pytest.mark.parametrize(
    ("create_value", "expected_status", "expected_text"),
    [
        (lambda: send_email(), "ok", "Sent."),
        (lambda: return_coroutine(), "ok", "Sent."),
        (submit_to_thread, "ok", "Sent."),
        (lambda: iter_rows(), "ok", "[1,2]"),
        (lambda: {"rows": (n for n in range(2))}, "ok", '{"rows":[0,1]}'),
        (lambda: map(int, ["1", "x"]), "error", "Error: ValueError: invalid literal"),
        (lambda: {"rows": [(1 / n for n in (1, 0))]}, "error", "Error: ZeroDivisionError"),
        (
            lambda: [LazyQuery()],
            "error",
            "Error: TypeError: the result contains an unawaited LazyQuery",
        ),
        (
            lambda: [send_email()],
            "error",
            "Error: TypeError: the result contains an unawaited coroutine",
        ),
    ],
)
async def test_lazy_result_is_consumed_before_the_call_is_ok(
    create_value, expected_status, expected_text, is_async
):
    receipt = await run_returning(create_value, is_async)
    assert receipt.status == expected_status
    assert receipt.result.startswith(expected_text)


async def test_timeout_while_consuming_a_lazy_write_is_unknown():
    def iter_payments():
        yield "paid"
        raise TimeoutError

    assert (await run_returning(iter_payments, is_async=True)).status == "unknown"


async def test_infinite_iterator_is_an_error(monkeypatch):
    monkeypatch.setattr(return_values, "MAX_ITERATOR_ITEMS", 1000)
    receipt = await run_returning(count, is_async=True)
    assert (receipt.status, "more than 1,000 items" in receipt.result) == ("error", True)


@pytest.mark.parametrize(
    ("tool_name", "expected_advice"),
    [("read", "call its tool again"), ("write", "do not repeat"), ("removed", "do not repeat")],
)
async def test_missing_stored_result_never_advises_repeating_a_write(tool_name, expected_advice):
    history = [
        Message.user("Go."),
        Message("assistant", (call(tool_name, id="old"),)),
        Message("tool", (ToolResult("old", tool_name, "head and tail", full_length=9000),)),
    ]
    tools = [fake_tool("read", read_only=True), fake_tool("write")]
    script = [call("read_result", {"call_id": "old"}), "Done."]
    (receipt,) = (await run_script(script, tools=tools, history=history)).result.receipts
    assert expected_advice in receipt.result
