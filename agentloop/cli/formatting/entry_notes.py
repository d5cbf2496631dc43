"""One-line descriptions of the journal entries that are not model calls or tool calls."""

from typing import NamedTuple

from agentloop import events as ev
from agentloop.cli.formatting.quantities import format_amount, format_count, format_duration
from agentloop.cli.formatting.severity import Severity
from agentloop.termination import LimitDetail


class Note(NamedTuple):
    severity: Severity
    title: str
    text: str


def build_note(entry: ev.Entry) -> Note | None:
    match entry:
        case ev.AttemptDiscarded(reason="request_adapted", fallback=None):
            return Note("info", "adapted", "the request was changed for this server, and is resent")
        case ev.AttemptDiscarded(reason=reason, delay=delay, fallback=fallback):
            action = "retrying" if fallback is None else "trying a fallback model"
            if delay:
                action += f" in {format_duration(delay)}"
            return Note("warning", "retry", f"the attempt was discarded ({reason}); {action}")
        case ev.Compacted():
            return Note("info", "compacted", _format_compaction(entry))
        case ev.BudgetWarning(detail=limit):
            return Note("warning", "budget low", f"{_format_limit_usage(limit)}; few calls remain")
        case ev.Overspent(detail=limit):
            return Note("error", "over budget", _format_limit_usage(limit))
        case ev.LoopWarning(detail=loop):
            return Note("warning", "looping", f"{loop.signal}: {loop.tool}, {loop.count} times")
        case ev.Corrected(problem=problem):
            return Note("warning", "corrected", problem)
        case ev.LimitLearned(model=model, key=key, tokens=tokens):
            return Note("info", "learned", f"{key} of {model} is {tokens:,} tokens")
        case ev.Sampled(high=upper_bound):
            return Note("info", "sampled", f"the next request has at most {upper_bound:,} tokens")
        case ev.InputDropped(estimated=estimated, reported=reported):
            text = f"the server counted {reported:,} of about {estimated:,} tokens"
            return Note("warning", "input dropped", f"{text}; check its context window")
        case ev.Stripped(what=content_kind):
            text = f"the provider rejected {content_kind}, which later requests omit"
            return Note("warning", "stripped", text)
        case ev.Steered(text=text):
            return Note("info", "steered", text)
        case ev.ApprovalRequested(call=call):
            return Note("warning", "waiting", f"{call.tool} needs a decision")
        case ev.ApprovalAnswered(decision=decision):
            text = decision.call.tool + (f" ({decision.reason})" if decision.reason else "")
            return Note("info", "approved" if decision.approved else "denied", text)
    return None


def _format_compaction(entry: ev.Compacted) -> str:
    changes = [
        f"{format_count(count, noun)} {verb}"
        for count, noun, verb in (
            (entry.dropped, "message", "dropped" if entry.summary is None else "summarized"),
            (entry.stubbed, "message", "stubbed"),
            (len(entry.clipped), "result", "truncated"),
            (sum(len(indexes) for _, indexes in entry.omitted_media), "media item", "omitted"),
        )
        if count
    ]
    return ", ".join([f"{entry.before:,} → {entry.after:,} tokens ({entry.trigger})", *changes])


def _format_limit_usage(detail: LimitDetail) -> str:
    scope_kind, _, name = detail.scope.partition(":")
    used, limit = format_amount(detail.key, detail.used), format_amount(detail.key, detail.limit)
    suffix = f" in the session {name}" if scope_kind == "shared" else ""
    return f"{detail.key} at {used} of {limit}{suffix}"
