"""Logging of entries through structlog, if it is configured. Logs hold no prompt, result or key."""

import sys
from typing import Any

from agentloop import events as ev

_LEVEL_AND_FIELDS: dict[type, tuple[str, tuple[str, ...]]] = {
    ev.RunOpened: ("info", ("model",)),
    ev.AttemptStarted: ("debug", ("model", "purpose", "estimate")),
    ev.AttemptEnded: ("debug", ("model", "purpose", "finish")),
    ev.AttemptDiscarded: ("warning", ("reason", "delay", "fallback")),
    ev.LimitLearned: ("info", ("model", "key", "tokens")),
    ev.Sampled: ("info", ("model", "high")),
    ev.InputDropped: ("warning", ("model", "estimated", "reported")),
    ev.Stripped: ("warning", ("what",)),
    ev.Corrected: ("info", ()),
    ev.ApprovalRequested: ("info", ()),
    ev.CallStarted: ("debug", ("call_id", "tool")),
    ev.CallFinished: ("info", ("duration",)),
    ev.BudgetWarning: ("warning", ()),
    ev.Overspent: ("error", ()),
    ev.LoopWarning: ("warning", ()),
    ev.Compacted: ("info", ("trigger", "before", "after")),
    ev.RunStopped: ("info", ()),
}


def get_logger() -> Any:
    """Return `None` unless the application has imported and configured structlog."""
    structlog = sys.modules.get("structlog")
    return structlog.get_logger("agentloop") if structlog and structlog.is_configured() else None


def log_entry(logger: Any, entry: ev.Entry) -> None:
    if type(entry) not in _LEVEL_AND_FIELDS:
        return
    level, names = _LEVEL_AND_FIELDS[type(entry)]
    fields = {name: getattr(entry, name) for name in names}
    match entry:
        case ev.AttemptEnded(usage=usage, fault=fault):
            fields |= {"tokens": usage.total_tokens, "fault": fault and fault.kind}
        case ev.RunStopped(usage=usage, termination=termination):
            fields |= {"tokens": usage.total_tokens, "kind": termination.kind.value}
        case ev.CallFinished(result=result):
            fields |= {"call_id": result.call_id, "tool": result.tool, "status": result.status}
            if entry.traceback:
                level, fields["exception"] = "error", entry.traceback
        case ev.ApprovalRequested(call=call):
            fields |= {"call_id": call.call_id, "tool": call.tool}
        case ev.BudgetWarning(detail=limit) | ev.Overspent(detail=limit):
            fields |= {name: getattr(limit, name) for name in ("scope", "key", "used", "limit")}
        case ev.LoopWarning(detail=loop):
            fields |= {"signal": loop.signal, "tool": loop.tool, "count": loop.count}
    getattr(logger.bind(run_id=entry.run_id), level)(entry.type, **fields)
