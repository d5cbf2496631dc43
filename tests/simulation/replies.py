"""Generates the replies of the simulated model, both valid and invalid."""

import json

from pydantic import BaseModel

from agentloop.messages import Opaque
from agentloop.provider import CallChunk, ReasoningChunk, TextChunk
from tests.simulation.checks.history import hash_prefix
from tests.simulation.plan import HOSTS
from tests.simulation.world import DRAFT_WORD

REJECTED_WORD = "unchecked"  # the validator rejects output that contains it


class Answer(BaseModel):
    serial: int
    note: str


class ReplyGenerator:
    """Generates the reply to one request."""

    def __init__(self, worker, node, request, plan):
        self._worker, self._node, self._request, self._plan = worker, node, request, plan
        self._world, self._rng = worker.world, worker.world.rng
        self._answer = None

    def generate_reply(self):
        """Return the chunks and the finish reason. An integer chunk is a hidden token count."""
        worker, node, request = self._worker, self._node, self._request
        chunks = self._draw_reasoning()
        if request.max_tokens < 4000 and worker.draw_fault("max_output"):
            chunks += self._draw_padding(request.max_tokens)
        if worker.draw_fault("think_block"):
            chunks += self._draw_think_block()
            if self._world.secondary_rng.draw_bool(0.3):
                return chunks, "stop"
        if worker.draw_fault("refusal"):
            finish_reason = self._rng.choice(("refusal", "content_filter"))
            return chunks + self._split_text(self._draw_valid_answer()[0]), finish_reason
        if request.messages[0].text.startswith("<task>"):
            return chunks + self._split_text(self._draw_text()), "stop"
        if request.is_sample or not request.allow_tools:  # these replies can resemble an answer
            return chunks + self._split_text(self._draw_valid_answer()[0]), "stop"
        if worker.draw_fault("pause"):
            return chunks + self._split_text(self._draw_text()), "pause"
        node.reply_count += 1
        is_looping = (
            worker.fault_rates.get("infinite_loop") == 1
            and node.parent is None
            and node.reply_count < 12
        )
        if retried_calls := self._draw_retries():
            return chunks + retried_calls, "stop"
        is_tool_turn = is_looping or node.reply_count <= node.agent.tool_turn_count
        if node.agent.tools and not worker.is_fault_free and is_tool_turn:
            if self._rng.draw_bool(0.3):
                chunks += self._split_text(self._draw_text())
            return chunks + self._draw_call_chunks(is_looping), "stop"
        if request.preamble.tools and worker.draw_fault("textual_call"):
            return chunks + self._split_text(self._draw_textual_call()), "stop"
        if worker.draw_fault("invalid_answer"):
            return chunks + self._split_text(self._draw_invalid_answer()), "stop"
        self._answer = self._draw_valid_answer()
        return chunks + self._split_text(self._answer[0]), "stop"

    def record_delivery(self, finish_reason):
        if self._answer and finish_reason == "stop":
            text, output = self._answer
            user_messages = {m.text for m in self._request.messages if m.role == "user"}
            self._node.answers[text] = output, user_messages

    def _draw_padding(self, max_tokens):
        """Return about `max_tokens` reasoning tokens, or 3 times that if the limit is ignored."""
        token_count = max(max_tokens - self._rng.choice((0, 60, 150)), 1)
        token_count *= 3 if self._plan.overbilling == "ignores_max_tokens" else 1
        if self._plan.reasoning == "hidden":
            return [token_count]
        return [ReasoningChunk(self._rng.draw_words(token_count), slot="padding")]

    def _draw_think_block(self):
        """Return a block with a valid draft of an answer, split inside both tags."""
        rng = self._world.secondary_rng
        draft = Answer(serial=self._world.allocate_id(), note=DRAFT_WORD).model_dump_json()
        text = f"{rng.choice(('', '\n'))}<think>\n```json\n{draft}\n```\n</think>\n"
        start, end = rng.randint(1, 8), -rng.randint(2, 9)
        return [TextChunk(text[:start]), TextChunk(text[start:end]), TextChunk(text[end:])]

    def _draw_textual_call(self):
        rng = self._world.secondary_rng
        name = rng.choice(self._request.preamble.tools).name
        text = json.dumps({"name": name, "arguments": {"task": "the usual"}})
        forms = (f"<tool_call>\n{text}\n</tool_call>", f"```json\n{text}\n```", f'{name}(task="a")')
        return rng.choice((text, *forms))

    def _draw_retries(self):
        """Return chunks that repeat the latest calls that failed at their service."""
        messages, rng, chunks = self._request.messages, self._world.secondary_rng, []
        calls = next((message.calls for message in reversed(messages) if message.calls), ())
        for slot, call in enumerate(() if self._worker.is_fault_free else calls):
            effects = self._node.effects.get(call.id)
            if effects and effects[-1].service_fault and rng.draw_bool(0.8):
                arguments = json.dumps(dict(reversed(json.loads(call.arguments).items())))
                call_id = f"c{self._world.allocate_id()}"
                chunks += _split_call(slot, call_id, call.name, arguments)
        return chunks

    def _draw_text(self):
        is_long = self._worker.draw_fault("long_text")
        return self._rng.draw_words(self._rng.draw_log_uniform(100, 1500) if is_long else 6)

    def _split_text(self, text):
        words = text.split(" ")
        step = max(len(words) // self._rng.choice((1, 1, 1, 2, 2, 80)), 1)
        return [
            TextChunk(" " * bool(start) + " ".join(words[start : start + step]))
            for start in range(0, len(words), step)
        ]

    def _draw_reasoning(self):
        if self._plan.reasoning is None:
            return []
        hidden_tokens = self._rng.draw_log_uniform(1, 12 if self._worker.is_fault_free else 600)
        hidden_tokens *= self._plan.reasoning == "hidden"
        is_bound = self._plan.reasoning == "visible"
        prefix_hash = hash_prefix(self._request, len(self._request.messages)) if is_bound else None
        state = Opaque(self._plan.name, {"hidden": hidden_tokens, "prefix": prefix_hash}, is_bound)
        text = "" if hidden_tokens else self._rng.draw_words(4)
        return [hidden_tokens, ReasoningChunk(text, state=state)]

    def _draw_valid_answer(self):
        answer = Answer(serial=self._world.allocate_id(), note=self._draw_text())
        if not self._node.agent.has_typed_output:
            text = f"Answer {answer.serial}: {answer.note}"
            return text, text
        template = self._rng.choice(("{}", "{}", "Here:\n```json\n{}\n```", "Here:\n{}\nDone."))
        return template.format(answer.model_dump_json()), answer

    def _draw_invalid_answer(self):
        agent, candidates = self._node.agent, ["", " \n"]
        valid_json = json.dumps({"serial": self._world.allocate_id(), "note": "a note"})
        if agent.has_typed_output:
            candidates += "No JSON.", '{"serial": "x"}', valid_json[:-1]
            candidates += f"{valid_json}\n{valid_json}", f"Not {valid_json}."
        if agent.has_validator:
            candidates += [valid_json.replace("a note", REJECTED_WORD)] * 2
        return self._rng.choice(candidates)

    def _draw_call_chunks(self, is_looping):
        rng, chunks = self._rng, []
        previous_calls = [call for message in self._request.messages for call in message.calls]
        if is_looping and previous_calls:
            self._worker.record_fault("infinite_loop")
        fans_out = self._world.plan.scenario == "siblings" and self._node.parent is None
        batch_sizes = (3, 4, 5) if fans_out else (1, 1, 1, 2, 2, 3, 4)
        for slot in range(1 if is_looping else rng.choice(batch_sizes)):
            name, arguments = self._draw_call(previous_calls, is_looping)
            call_id = f"c{self._world.allocate_id()}"
            if self._worker.draw_fault("bad_id"):
                previous_id = previous_calls[-1].id if previous_calls else None
                call_id = rng.choice((None, "same", "call_2", previous_id))
            chunks += _split_call(slot, call_id, name, arguments)
        return chunks

    def _draw_call(self, previous_calls, is_looping):
        world, rng, worker = self._world, self._rng, self._worker
        results = [result for message in self._request.messages for result in message.results]
        unknown_ids = {result.call_id for result in results[-4:] if result.status == "unknown"}
        if unknown_ids and rng.draw_bool(0.7):
            world.coverage.add("model: repeated an unknown call")
            call = next(call for call in previous_calls if call.id in unknown_ids)
            return call.name, call.arguments
        if previous_calls and (is_looping or worker.draw_fault("repeat")):
            call = previous_calls[-1] if is_looping else rng.choice(previous_calls)
            return call.name, call.arguments
        truncated_ids = [result.call_id for result in results if result.full_length]
        reads_truncated_result = truncated_ids and rng.draw_bool(0.15)
        if reads_truncated_result or (previous_calls and worker.draw_fault("read_result")):
            arguments = {
                "call_id": rng.choice(truncated_ids or [call.id for call in previous_calls]),
                "offset": rng.choice((0, 900)),
            }
            return "read_result", json.dumps(arguments)
        tools = self._node.agent.tools  # includes the tools that the capability hides
        tool = rng.choices(tools, [3 if tool.child else 2 for tool in tools])[0]
        # A constant task makes different agents and runs issue identical calls.
        is_constant = rng.draw_bool(0.25)
        task = "the usual" if is_constant else f"task {world.allocate_id()} {self._draw_text()}"
        arguments = {"task": task}
        if tool.kind == "plain":
            arguments["host"] = HOSTS[len(task) % len(HOSTS)]
        text = json.dumps(arguments)
        if worker.draw_fault("bad_call"):
            malformed_text = rng.choice((text[:-1], text[:-5], "[]", "", '{"other": "\\ud800"}'))
            return rng.choice(((tool.name, malformed_text), ("no_such_tool", text), ("", text)))
        return tool.name, text


def _split_call(slot, call_id, name, arguments):
    head, space, tail = arguments.partition(" ")
    return CallChunk(head, slot, id=call_id, name=name), CallChunk(space + tail, slot)
