"""Replies to the approval prompt, with the command on a pseudo-terminal in this process."""

import os
import pty
import sys
import threading
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from agentloop.cli import main
from tests.cli.model_server import MockReply, build_call_reply

END_OF_INPUT = "\x04"


@pytest.fixture
def interactive_cli(model, monkeypatch):
    """A function that runs the command, answers each prompt, and returns the status and output."""

    def run_with_replies(*replies):
        master_fd, slave_fd = pty.openpty()
        output = bytearray()

        def answer_prompts():
            reply_count = 0
            with suppress(OSError):  # the slave side is closed
                while data := os.read(master_fd, 65_536):
                    output.extend(data)
                    if output.count(b"[l]ater:") > reply_count:
                        os.write(master_fd, (*replies, END_OF_INPUT)[reply_count].encode())
                        reply_count += 1

        (thread := threading.Thread(target=answer_prompts, daemon=True)).start()
        with ExitStack() as stack, monkeypatch.context() as patch:
            stack.callback(os.close, slave_fd)
            patch.setenv("TERM", "xterm")
            for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
                patch.setattr(sys, name, stack.enter_context(os.fdopen(os.dup(slave_fd), mode)))
            with pytest.raises(SystemExit) as exit_info:
                main(["run", "Hi", "--tools", "shell", *model.flags])
        thread.join()
        os.close(master_fd)
        return exit_info.value.code, output.decode()

    return run_with_replies


@pytest.mark.parametrize(
    ("replies", "status", "execution_count"),
    [
        (["y\n", "YES\n"], 0, 2),
        (["a\n"], 0, 2),
        (["\n", "y but not now\n", "y\n", "n\n"], 0, 1),
        (["l\n"], 1, 0),
        ([END_OF_INPUT], 1, 0),
    ],
)
def test_call_executes_only_after_an_unqualified_approval(
    interactive_cli, model, replies, status, execution_count
):
    log = Path("log")
    log.touch()
    model.script = [
        *[build_call_reply("shell", command="echo ran >> log")] * 2,
        MockReply(["All ", "done."]),
    ]
    exit_status, output = interactive_cli(*replies)
    assert (exit_status, log.read_text().count("ran"), output.count("[l]ater:")) == (
        status,
        execution_count,
        len(replies),
    )
    assert ("All done." if status == 0 else "awaiting_approval") in output


def test_denial_reason_is_sent_to_the_model(interactive_cli, model):
    model.script = [build_call_reply("shell", command="ls"), "Fine."]
    assert interactive_cli("no, it is private\n")[0] == 0
    assert "it is private" in model.last_message
