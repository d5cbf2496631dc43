"""The server-sent event parser."""

import pytest

from agentloop.providers.transport.sse import EventReader


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_events_are_identical_for_any_split(newline):
    text = (
        "\ufeffdata: é\u2028\n\n: note\nid: 1\nevent: x\ndata:a\ndata:b\n\n\nretry: 5\ndata:c\n\n"
    )
    body = text.replace("\n", newline).encode()
    for first in range(len(body)):
        for second in range(first, len(body)):
            reader = EventReader()
            blocks = (body[:first], body[first:second], body[second:])
            events = [data.decode() for block in blocks for data in reader.feed_block(block)]
            assert (events, reader.non_event_bytes) == ([" é\u2028", "a\nb", "c"], b"")
