"""`run`: the prompt, the exit status and sessions."""

import pytest

from agentloop import MisuseError, NodeInput, NodeSpec
from tests.cli.output import extract_suggested_command


def test_prompt_is_read_from_standard_input(cli, model):
    model.script = ["Yes."]
    cli("run", *model.flags, input="\ufeffUn café\r\net un thé\r\n".encode())
    assert model.last_message == "Un café\net un thé"
    assert "not UTF-8" in cli("run -", *model.flags, input=b"caf\xe9", status=2).stderr
    with pytest.raises(MisuseError) as empty_prompt:
        NodeInput(NodeSpec("main"), " ")
    assert str(empty_prompt.value) in cli("run -", *model.flags, input=" \n", status=2).stderr


def test_only_the_expected_termination_exits_with_0(cli, model):
    model.script = ["Hello."]
    cli("run Hi --tokens 5", *model.flags, status=1)
    cli("run Hi --tokens 5 --expect budget_exhausted", *model.flags)
    assert not model.requests
    cli("run Hi --expect budget_exhausted", *model.flags, status=1)


def test_session_budget_is_shared_between_runs(cli, model):
    model.script = ["One.", "Two."]
    session = "--session team --session-model-calls 1"
    assert "session team: 1 of 1 model_calls" in cli(f"run A {session}", *model.flags).stderr
    stopped = cli(f"run B {session}", *model.flags, status=1)
    assert len(model.requests) == 1
    assert cli(extract_suggested_command(stopped, "To continue")).stdout == "Two.\n"
