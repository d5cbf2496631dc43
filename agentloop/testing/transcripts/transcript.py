"""`Transcript`, a human-readable file of runs that a test can replay, and its export."""

import re
from collections import defaultdict
from dataclasses import dataclass
from functools import cache
from itertools import count
from os import PathLike
from pathlib import Path
from typing import Annotated, Self

from pydantic_core import ValidationError
lazy from pydantic import ConfigDict, Discriminator, TypeAdapter

from agentloop.errors import MisuseError
from agentloop.events import AttemptStarted
from agentloop.store import Store
from agentloop.testing.transcripts.builder import TranscriptBuilder
from agentloop.testing.transcripts.json_format import parse_json, render_json
from agentloop.testing.transcripts.ordering import clear_irrelevant_order
from agentloop.testing.transcripts.steps import Count, Step
from agentloop.util.private_files import write_private_file
from agentloop.util.validation import format_validation_error

FORMAT = 1


@dataclass(frozen=True, slots=True)
class Transcript:
    nodes: dict[str, list[Step]]
    """`1` is the first run, and `1/3` the child that its third call started."""

    def dumps(self) -> str:
        keys = sorted(self.nodes, key=lambda key: [int(n) for n in re.findall(r"\d+", key)])
        return (
            render_json({"format": FORMAT, "nodes": {key: self.nodes[key] for key in keys}}) + "\n"
        )

    def save(self, path: str | PathLike[str]) -> None:
        # A lone surrogate becomes its JSON escape.
        data = self.dumps().encode(errors="backslashreplace")
        write_private_file(Path(path), data)

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Self:
        try:
            data = parse_json(Path(path).read_text(encoding="utf-8-sig"))
        except (ValueError, TypeError, RecursionError) as error:
            raise MisuseError(f"{path} is not a transcript in UTF-8 JSON: {error}.") from None
        version = data.get("format") if isinstance(data, dict) else None
        if type(version) is not int:
            raise MisuseError(f'{path} is not a transcript: it has no "format" number.')
        if version > FORMAT:
            raise MisuseError(
                f"{path} has format {version}, and this release reads up to {FORMAT}; "
                "upgrade agentloop."
            )
        try:
            return cls(_get_nodes_adapter().validate_python(data.get("nodes")))
        except ValidationError as error:
            raise MisuseError(
                f"{path} is invalid under nodes: {format_validation_error(error)}."
            ) from None


async def export_transcript(store: Store, run_id: str) -> Transcript:
    """Return the transcript of a stored run and its descendants, across all its resumes."""
    order_counter = count(1)
    builders: dict[str, TranscriptBuilder] = defaultdict(lambda: TranscriptBuilder(order_counter))
    for entry in await store.load(run_id):
        builder = builders[entry.run_id]
        if isinstance(entry, AttemptStarted) and entry.counted:
            builder.steps.append(Count(tokens=entry.counted))
        builder.apply_entry(entry)
    if not builders:
        raise MisuseError(f"The store has no run {run_id!r}; check the id and the store.")
    for builder in builders.values():
        await builder.load_full_results(store, run_id)
    nodes = {
        f"1{node_id.removeprefix(run_id)}": builder.steps for node_id, builder in builders.items()
    }
    return Transcript(clear_irrelevant_order(nodes))


@cache
def _get_nodes_adapter() -> TypeAdapter[dict[str, list[Step]]]:
    nodes_type = dict[str, list[Annotated[Step, Discriminator("type")]]]
    return TypeAdapter(nodes_type, config=ConfigDict(extra="forbid"))
