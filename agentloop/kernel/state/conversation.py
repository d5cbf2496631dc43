"""The part of a node's state that holds its messages."""

from agentloop.events import Compacted, Corrected, Noticed, RunStarted, Stripped
from agentloop.kernel.state.window import WindowItem, compact_window, strip_window
from agentloop.messages import Message


class ConversationState:
    def __init__(self, started: RunStarted) -> None:
        self._prompt = started.prompt
        self.messages = [*started.history, started.prompt]
        """The whole conversation, without compaction or notices."""
        context_parts = started.context.parts if started.context else ()
        task = Message("user", (*context_parts, *started.prompt.parts))
        self.window = [*map(WindowItem, started.history), WindowItem(task, "task")]
        self.edit_count = 0
        """The number of changes to `window` other than appending."""
        self.rewrite_count = 0
        """The number of edits that invalidated a provider's token count."""
        self.is_compacted = False
        """The window has been compacted for the next turn."""
        self.pending_steering: list[str] = []
        self.noticed_causes: set[str] = set()

    def append_message(self, message: Message) -> None:
        self.messages.append(message)
        self.window.append(WindowItem(message))

    def apply_correction(self, entry: Corrected) -> None:
        text = f"Your last reply could not be used: {entry.problem}. Please reply again."
        self.append_message(Message.user(text))

    def apply_notice(self, entry: Noticed) -> None:
        self.noticed_causes.update(entry.causes)
        self.window.append(WindowItem(Message.user(entry.text), "notice"))

    def apply_compaction(self, entry: Compacted, is_last_batch_counted: bool) -> None:
        self.window = compact_window(self.window, entry)
        self.edit_count += 1
        self.rewrite_count += bool(
            entry.dropped or entry.stubbed or entry.omitted_media or is_last_batch_counted
        )
        self.is_compacted = True

    def apply_stripping(self, entry: Stripped) -> None:
        items = [WindowItem(m, "task" if m is self._prompt else "step") for m in self.messages]
        self.messages = [message for message, _ in strip_window(items, entry) if message.parts]
        self.window = strip_window(self.window, entry)
        self.edit_count += 1
        self.rewrite_count += 1

    def allow_compaction(self) -> None:
        self.is_compacted = False

    def enqueue_steering(self, text: str) -> None:
        self.pending_steering.append(text)

    def flush_steering(self) -> None:
        """Move the pending steering messages into the conversation."""
        for message in map(Message.user, self.pending_steering):
            self.messages.append(message)
            self.window.append(WindowItem(message, "task"))
        self.pending_steering.clear()
        self.is_compacted = False
