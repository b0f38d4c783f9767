"""A user at a terminal: runs the real command on a pseudo-terminal, in front of an emulator."""

import copy
import fcntl
import json
import os
import re
import select
import signal
import struct
import subprocess
import sys
import termios
import time
from contextlib import suppress
from pathlib import Path

import pyte

from orchestrator import ConfigError, SandboxConfig
from orchestrator.records.runs import RunStore

_TAKE_TERMINAL = (
    "import fcntl, os, sys, termios; fcntl.ioctl(0, termios.TIOCSCTTY, 0); "
    "os.execv(sys.argv[1], sys.argv[1:])"
)
# It repairs no mode itself, as an interactive one might.
SHELL = """"$@"; echo The shell is back; read line; echo "It read [$line]"; sleep 600"""


def events(*kinds):
    """Of the last run, so far."""
    runs = RunStore(SandboxConfig().records)
    with suppress(ConfigError, FileNotFoundError):
        lines = (runs.find("last").folder / "audit.jsonl").read_text().split("\n")[:-1]
        return [event["data"] for event in map(json.loads, lines) if event["kind"] in kinds]
    return []


class _Emulator(pyte.Screen):
    """pyte lacks the alternate screen and private queries."""

    _main = None

    def set_mode(self, *modes, **private):
        if 1049 in modes:
            self._main = copy.deepcopy((self.buffer, self.cursor))
        super().set_mode(*modes, **private)

    def reset_mode(self, *modes, **private):
        if 1049 in modes and self._main:
            self.buffer, self.cursor = self._main
        super().reset_mode(*modes, **private)

    def report_device_status(self, mode=0, **_):
        super().report_device_status(mode)


class User:
    def __init__(self, *arguments, rows=30, columns=100, shell="", **options):
        """`shell` is a script to run the command in."""
        self.received = b""
        """Every byte that has reached the terminal."""
        self._ours, self.tty = os.openpty()
        self._screen = _Emulator(columns, rows)
        self.reply = self.type
        """What becomes of the terminal's answer to a query."""
        self._screen.write_process_input = lambda answer: self.reply(answer)
        self._stream = pyte.ByteStream(self._screen)
        self.resize(rows, columns)
        self.modes_at_first = termios.tcgetattr(self.tty)
        streams = dict.fromkeys(["stdin", "stdout", "stderr"], self.tty)
        command = [
            sys.executable,
            "-c",
            _TAKE_TERMINAL,
            *["/bin/sh", "-c", shell, "sh"] * bool(shell),
        ]
        command += [sys.executable, "-m", "orchestrator", *map(str, arguments)]
        self.process = subprocess.Popen(command, start_new_session=True, **streams, **options)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGTERM)
        self.wait()
        self.hang_up()
        os.close(self.tty)

    @property
    def screen(self):
        return "\n".join(row.rstrip() for row in self._screen.display)

    @property
    def text(self):
        return self.received.decode(errors="replace")

    def type(self, keys):
        with open(self._ours, "wb", closefd=False) as keyboard:
            keyboard.write(keys.encode())

    def answer(self, about, letter):
        """The host's question, as its menu says to."""
        self.until(lambda: about in self.screen and "Allow it?" in self.screen, about)
        self.type(re.search(rf"(?m)^ +({letter}\d*)  ", self.screen)[1] + "\r")

    def signal(self, number):
        """To the command, below a shell."""
        pid = self.process.pid
        os.kill(int(Path(f"/proc/{pid}/task/{pid}/children").read_text()), number)

    def enter(self, line):
        """Claude Code takes an Enter that comes along with the text for part of a paste."""
        self.type(line)
        self.until(lambda: "".join(line.split()) in "".join(self.screen.split()), line)
        self.type("\r")

    def resize(self, rows, columns):
        self._screen.resize(rows, columns)
        fcntl.ioctl(self._ours, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def hang_up(self):
        if self._ours is not None:
            os.close(self._ours)
            self._ours = None

    def see(self, text):
        self.until(lambda: text in self.screen, text)

    def until(self, condition, what="it", seconds=90):
        deadline = time.monotonic() + seconds
        while not condition():
            gone = self.process.poll() is not None
            if (not self._read(0.5 if gone else 0.05) and gone) or time.monotonic() > deadline:
                assert condition(), f"Waited in vain for {what!r}. The screen:\n{self.screen}"

    def wait(self):
        self.until(lambda: self.process.poll() is not None, "the end")
        while self._read(0.1):
            pass
        return self.process.returncode

    def _read(self, seconds):
        if not select.select([self._ours] if self._ours else [], [], [], seconds)[0]:
            return False
        data = os.read(self._ours, 2**16)
        self.received += data
        self._stream.feed(data)
        return True
