"""Running the command as a subprocess in an emulated terminal."""

import fcntl
import os
import pty
import select
import signal
import struct
import subprocess
import sys
import termios
import time

import pyte

CLI_COMMAND = [sys.executable, "-m", "agentloop.cli"]
TIMEOUT = 60  # seconds


def _enable_terminal_signals():
    """Make Ctrl-C send SIGINT, which a background job inherits as ignored, as nohup does SIGHUP."""
    fcntl.ioctl(0, termios.TIOCSCTTY, 0)
    for signal_number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(signal_number, signal.SIG_DFL)


class Terminal:
    """The command in a pseudo-terminal. `text` is the content of the screen."""

    def __init__(self, *arguments, **redirects):
        self.raw_output = b""
        self._screen = pyte.Screen(160, 60)
        self._emulator = pyte.ByteStream(self._screen)
        self._master_fd, slave_fd = pty.openpty()
        fcntl.ioctl(slave_fd, termios.TIOCSWINSZ, struct.pack("4H", 60, 160, 0, 0))
        self.process = subprocess.Popen(
            [*CLI_COMMAND, *arguments],
            **{"stdin": slave_fd, "stdout": slave_fd, "stderr": slave_fd, **redirects},
            env={**os.environ, "TERM": "xterm", "COLUMNS": "160", "LINES": "60"},
            start_new_session=True,
            preexec_fn=_enable_terminal_signals,
        )
        os.close(slave_fd)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self.process:
            self.process.kill()
        os.close(self._master_fd)

    @property
    def text(self):
        return "\n".join(line.rstrip() for line in self._screen.display).rstrip()

    @property
    def is_cursor_hidden(self):
        return self._screen.cursor.hidden

    def send_keys(self, keys):
        os.write(self._master_fd, keys.encode())

    def wait_for_text(self, text, count=1):
        deadline = time.monotonic() + TIMEOUT
        while self.text.count(text) < count:
            assert time.monotonic() < deadline and self._read_output(), self.text

    def wait_for_exit(self):
        while self._read_output():
            pass
        return self.process.wait(TIMEOUT)

    def _read_output(self):
        assert select.select([self._master_fd], [], [], TIMEOUT)[0], self.text
        try:
            data = os.read(self._master_fd, 65_536)
        except OSError:  # the slave side is closed
            return False
        self.raw_output += data
        self._emulator.feed(data)
        return bool(data)
