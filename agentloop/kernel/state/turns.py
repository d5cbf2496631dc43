"""The part of a node's state that tracks replies."""

from typing import NamedTuple

from agentloop.events import AttemptDiscarded, AttemptEnded, AttemptStarted
from agentloop.util.validation import is_blank


class OutputTruncation(NamedTuple):
    """How the output token limit has truncated the attempts of the current turn."""

    times: int = 0
    max_tokens: int = 0
    """The limit of the last truncated attempt that no budget had lowered."""
    min_tokens: int = 0
    """The turn is not retried with a limit that a budget lowers below this."""

    def add_attempt(self, attempt: AttemptStarted) -> OutputTruncation:
        max_tokens = attempt.hold.output_tokens
        if attempt.lowered:
            return self._replace(min_tokens=2 * max_tokens)
        return OutputTruncation(self.times + 1, max_tokens)


_NO_TRUNCATION = OutputTruncation()


class TurnState:
    def __init__(self) -> None:
        self.count = 0
        self.correction_count = 0
        """Consecutive corrections."""
        self.final_reply: str | None = None
        """A reply without tool calls, which is either the output or needs a correction."""
        self.text = ""
        """The text of the latest reply that had any, complete or partial."""
        self._accepted_text = ""
        self.last_attempt: AttemptStarted | None = None
        """The latest attempt whose purpose is `turn`."""
        self.unaccepted_attempt: AttemptEnded | None = None
        """An attempt that has been neither accepted nor discarded."""
        self.truncation = _NO_TRUNCATION
        self.is_wrapped_up = False

    def start_turn(self, entry: AttemptStarted) -> None:
        self.last_attempt, self.unaccepted_attempt, self.is_wrapped_up = entry, None, False

    def end_attempt(self, started: AttemptStarted, ended: AttemptEnded) -> None:
        """Apply the end of a turn or of a wrap-up."""
        if not is_blank(text := ended.message.text):
            self.text = text
        if ended.purpose == "wrap_up" and ended.finish and not ended.fault:
            self.is_wrapped_up, self._accepted_text = True, self.text
        elif ended.accepted:
            self.count += 1
            self._accepted_text, self.truncation = self.text, _NO_TRUNCATION
            if ended.message.calls:
                self.correction_count = 0
            elif ended.finish != "pause":
                self.final_reply = text
        else:
            self.unaccepted_attempt = ended
            if ended.finish == "length" and not ended.fault:
                self.truncation = self.truncation.add_attempt(started)

    def discard_attempt(self, entry: AttemptDiscarded) -> None:
        self.text, self.unaccepted_attempt = self._accepted_text, None
        if entry.fallback is not None:
            self.truncation = _NO_TRUNCATION

    def add_correction(self) -> None:
        self.correction_count += 1
        self.final_reply = None

    def reset_corrections(self) -> None:
        self.correction_count = 0

    def discard_final_reply(self) -> None:
        """Require a new reply, because a steering message was added."""
        self.final_reply, self.truncation = None, _NO_TRUNCATION
