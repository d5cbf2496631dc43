"""The screen content of the command in an emulated terminal."""

import subprocess
import threading
from pathlib import Path

from tests.cli.model_server import MockReply, build_call_reply
from tests.cli.pseudo_terminal import Terminal
from tests.cli.sample_runs import INJECTION_PAYLOAD

APPROVAL_PROMPT = "[l]ater:"


def test_reply_streams_and_discarded_attempt_is_erased(model):
    disconnect, send_remainder = threading.Event(), threading.Event()
    model.script = [
        MockReply(["Wrong start\nover\nseveral lines", disconnect], disconnect=True),
        MockReply(["First half", send_remainder, ", second."]),
    ]
    with Terminal("run", "Hi", "--tokens", "90000", *model.flags) as terminal:
        terminal.wait_for_text("Wrong start")
        terminal.wait_for_text("tokens: 0/90000")
        disconnect.set()
        terminal.wait_for_text("First half")
        send_remainder.set()
        assert terminal.wait_for_exit() == 0
        assert terminal.text.startswith("run ")
        assert "discarded" in terminal.text
        assert "Wrong start" not in terminal.text
        assert terminal.text.count("First half") == terminal.text.count("tokens: ") == 1
        assert "\nFirst half, second.\n✓ completed" in terminal.text


def test_piped_stdout_receives_the_answer_and_the_terminal_receives_progress(model):
    model.script = [INJECTION_PAYLOAD]
    with Terminal("run", "Hi", *model.flags, stdout=subprocess.PIPE) as terminal:
        assert terminal.wait_for_exit() == 0
        assert terminal.process.stdout.read().decode() == f"{INJECTION_PAYLOAD}\n"
        assert "loud" not in terminal.text
        assert "completed" in terminal.text


def test_ctrl_c_keeps_the_partial_reply_and_prints_the_resume_command(cli, model):
    model.script = [MockReply(["So far", threading.Event()]), "All of it."]
    with Terminal("run", "Hi", "--run-id", "a", *model.flags) as terminal:
        terminal.wait_for_text("So far")
        terminal.send_keys("\x03")
        assert terminal.wait_for_exit() == 130
        assert "\nSo far\n! cancelled" in terminal.text
        assert terminal.text.count("tokens: ") == 1
        assert terminal.text.endswith("agentloop resume a")
        assert not terminal.is_cursor_hidden
    assert cli("resume a").stdout == "All of it.\n"


def test_each_approval_choice_is_applied(model):
    commands = ["echo x >> once", *["echo x >> always"] * 2, "touch no", "touch later"]
    model.script = [build_call_reply("shell", command=command) for command in commands]
    with Terminal("run", "Hi", "--tools", "shell", *model.flags) as terminal:
        for count, answer in enumerate(["", "yes but", "y", "a", "n use make", "l"], 1):
            terminal.wait_for_text(APPROVAL_PROMPT, count)
            terminal.send_keys(f"{answer}\n")
        assert terminal.wait_for_exit() == 1
        assert "agentloop approve" in terminal.text
    assert (Path("once").read_text(), Path("always").read_text()) == ("x\n", "x\nx\n")
    assert not (Path("no").exists() or Path("later").exists())
    assert "use make" in model.last_message


def test_ctrl_c_cancels_the_prompt_and_type_ahead_is_discarded(model):
    keys_sent = threading.Event()
    model.script = [MockReply(["Hm.", keys_sent], [("shell", {"command": "touch a"})])]
    with Terminal("run", "Hi", "--tools", "shell", *model.flags) as terminal:
        terminal.wait_for_text("Hm.")
        terminal.send_keys("y\n")
        keys_sent.set()
        terminal.wait_for_text(APPROVAL_PROMPT)
        terminal.send_keys("\x03")
        assert terminal.wait_for_exit() == 130
        assert "agentloop resume" in terminal.text
    assert not Path("a").exists()


def test_approval_prompts_of_children_are_serialized(model):
    Path("job.toml").write_text(
        'children = ["scout"]\nask = ["read_file"]\n[agents.scout]\ntools = ["read"]\n'
    )
    for name in ("left", "right"):
        Path(name).write_text(f"secret of {name}")

    def build_reply(body):
        first, *rest = body["messages"]
        if rest:
            return "Done."
        if first["content"] == "Hi":
            return MockReply(calls=[("scout", {"task": "left"}), ("scout", {"task": "right"})])
        return build_call_reply("read_file", path=first["content"])

    model.script = build_reply
    with Terminal("run", "Hi", "-c", "job.toml", *model.flags) as terminal:
        terminal.wait_for_text(APPROVAL_PROMPT)
        assert terminal.text.count("? read_file from scout") == 1
        approved, denied = ("left", "right") if "path: left" in terminal.text else ("right", "left")
        terminal.send_keys("y\n")
        terminal.wait_for_text(APPROVAL_PROMPT, 2)
        terminal.send_keys("n\n")
        assert terminal.wait_for_exit() == 0
        assert "→ scout: left\n→ scout 2: right" in terminal.text
    assert f"secret of {approved}" in str(model.requests)
    assert f"secret of {denied}" not in str(model.requests)


def test_untrusted_text_is_escaped_on_a_terminal(model):
    text_displayed = threading.Event()
    model.script = [
        MockReply([INJECTION_PAYLOAD, text_displayed], [("shell", {"command": INJECTION_PAYLOAD})]),
        INJECTION_PAYLOAD,
    ]
    with Terminal("run", "Hi", "--tools", "shell", *model.flags) as terminal:
        terminal.wait_for_text("loud")
        text_displayed.set()
        terminal.wait_for_text(APPROVAL_PROMPT)
        terminal.send_keys("n\n")
        assert terminal.wait_for_exit() == 0
        unwrapped = terminal.text.replace("\n", "").replace(" ", "")
        assert unwrapped.count(r"[boldred]loud[/]:smile:{{7*7}}\x1b]0;title\x07\x1b[2J") == 3
        for sequence in ("\x1b]", "\x07", "\x1b[2J", "\x9b", "\u202e"):
            assert sequence.encode() not in terminal.raw_output
