"""Rewrites a complete reply as the irregular streams that compatible servers send."""

import json
from contextlib import suppress
from dataclasses import replace

from agentloop.provider import CallChunk, Finish, TextChunk
from tests.simulation.checks.effects import build_signature


def rewrite_reply(worker, pairs, exchange):
    """Return (chunks, token count) pairs. No fault separates the chunks of one pair."""
    groups = [([chunk] if chunk else [], token_count) for chunk, token_count in pairs]
    if exchange.finish_reason != "stop":
        return groups
    exchange.calls = _list_valid_calls([chunk for chunk, _ in pairs])
    last_chunk, token_count = pairs[-1]
    rng = worker.world.secondary_rng
    if exchange.calls and worker.draw_fault("restated_call"):
        start = len(pairs) - 2 * len(exchange.calls)
        groups = groups[:start]
        for (head, head_tokens), (tail, tail_tokens) in zip(
            pairs[start::2], pairs[start + 1 :: 2], strict=True
        ):
            groups.append((_restate_call(rng, head, tail), head_tokens + tail_tokens))
        if rng.draw_bool(0.3):
            exchange.trailing_chunks = [replace(head, text=head.text + tail.text, is_snapshot=True)]
    elif _has_output(last_chunk, exchange) and worker.draw_fault("late_content"):
        index = len(last_chunk.text.rstrip()) // 2
        early, late = last_chunk.text[:index], last_chunk.text[index:]
        chunks = [replace(last_chunk, text=early), Finish(), replace(last_chunk, text=late)]
        groups[-1] = chunks, token_count
        exchange.finish_reason = rng.choice(("stop", None))
    return groups


def _has_output(chunk, exchange):
    return bool(exchange.calls or isinstance(chunk, TextChunk)) and bool(chunk.text.strip())


def _list_valid_calls(chunks):
    """Return the signature of each call, or `None` if any id, name or arguments are invalid."""
    call_chunks = [chunk for chunk in chunks if isinstance(chunk, CallChunk)]
    heads, tails = call_chunks[::2], call_chunks[1::2]
    if len({head.id for head in heads if head.id and head.name}) == len(heads):
        with suppress(ValueError):
            calls = [
                (head.name, json.loads(head.text + tail.text))
                for head, tail in zip(heads, tails, strict=True)
            ]
            if all(isinstance(arguments, dict) and "task" in arguments for _, arguments in calls):
                return [build_signature(*call) for call in calls]
    return None


def _restate_call(rng, head, tail):
    whole = replace(head, text=head.text + tail.text)
    snapshot, other_slot = replace(whole, is_snapshot=True), ("restated", head.slot)
    variants = {
        "second index": [head, tail, replace(whole, slot=other_slot)],
        "continued at a second index": [head, replace(tail, slot=other_slot, id=head.id)],
        "repeated": [whole, whole],
        "cumulative": [head, whole],
        "placeholder": [replace(head, text="{}"), head, tail],
        "final snapshot": [head, tail, snapshot],
        "only a snapshot": [replace(head, text=""), snapshot],
        "late name": [replace(head, name=None), replace(tail, name=head.name)],
        "split name": [replace(head, name=head.name[:3]), replace(tail, name=head.name[3:])],
    }
    return rng.choice(list(variants.values()))
