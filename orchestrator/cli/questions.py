"""What the host asks the person at its terminal: may a tool be called, may a host be reached.

Where a sandbox has the terminal, it chooses when a question comes and what the person was asked to
type just before. So there a yes needs a number that it has never seen.
"""

import io
import json
import logging
import os
import re
import secrets
import termios
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import anyio

from orchestrator.cli import output, stdio
from orchestrator.cli.terminal import Terminal

log = logging.getLogger(__name__)

MAX_SHOWN = 2**18
_TOO_LATE_SECONDS = 1
_GUESSES = 2  # or the sandbox could have someone paste every number
_REFUSING = {"n": "no", "x": "no to all"}
# What a terminal sends for other keys than letters, for the mouse, and as answers to queries.
_SEQUENCE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]?|[\]P][^\x07\x1b]*\x07?|O?.?)", re.DOTALL)


@dataclass(frozen=True)
class _Question:
    """In ASCII, in which nothing can hide or pose as other text."""

    subject: str
    details: str
    allowing: Mapping[str, str]
    number: str

    @property
    def choices(self) -> dict[str, str]:
        return {key + self.number: means for key, means in self.allowing.items()} | _REFUSING


class Questions:
    """One at a time."""

    def __init__(
        self,
        terminal: Terminal | None = None,
        pause: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        """`pause` stops whatever else draws on the terminal."""
        self._terminal, self._pause = terminal, pause
        self._asking = terminal.asking if terminal else anyio.Lock()
        self._unanswered = False
        self._enough_of: set[str] = set()

    async def may_call(self, tool: str, input: dict[str, Any]) -> bool:
        if (details := _in_full(input)) is None:
            log.warning("Refused a call to %s, which is too long to show you.", json.dumps(tool))
            return False
        subject = f"The agent wants to call {json.dumps(tool)} with:"
        return await self._put("tools", subject, details, {"y": "yes"}) == "y"

    async def may_reach(self, host: str, port: int) -> str:
        if self._unanswered and not (self._terminal or self._asking.locked()):
            return "no"  # `run` has been left alone, and must not wait for each host
        subject = f"The sandbox wants to connect to {host}, port {port}. It could send files there."
        allowing = {"o": "once, for this connection", "r": "for the rest of the run"}
        answer = await self._put("hosts", subject, "", allowing)
        return {"o": "once", "r": "run"}.get(answer, "no")

    async def _put(self, kind: str, subject: str, details: str, allowing: dict[str, str]) -> str:
        """The letter of the choice, if one was made."""
        number = str(10 + secrets.randbelow(90)) if self._terminal else ""
        question, answer = _Question(subject, details, allowing, number), ""
        async with self._asking:
            if kind in self._enough_of:
                return ""
            if self._terminal and self._terminal.lent:
                with suppress(EOFError):
                    async with self._terminal.taken_back():
                        answer = await _on_screen(self._terminal, question)
            elif _in_foreground():
                with output.held(), self._pause():
                    answer = await self._on_line(question)
            if answer == "x":
                self._enough_of.add(kind)
        return answer[0] if answer in question.choices else ""

    async def _on_line(self, question: _Question) -> str:
        """What was typed before the question, or for one that was withdrawn, is no answer to it."""
        output.note_now(question.subject, "yellow")
        if question.details:
            output.note_now(question.details)
        output.note_now("; ".join(f"{key}: {means}" for key, means in question.choices.items()))
        if self._unanswered:
            await anyio.sleep(_TOO_LATE_SECONDS)
        termios.tcflush(0, termios.TCIFLUSH)
        letters = "/".join([*(key + question.number for key in question.allowing), "N"])
        stdio.write(2, f"Allow it? [{letters}] ".encode())
        self._unanswered = True
        await anyio.wait_readable(0)
        self._unanswered = False
        answer = stdio.read(0, 4096).decode(errors="replace").strip().lower()
        return {"yes": "y", "once": "o", "run": "r"}.get(answer, answer)


def _in_full(input: dict[str, Any]) -> str | None:
    """None if it is too long. Indenting multiplies a deep one, so that stops at the limit."""
    text = io.StringIO()
    for piece in json.JSONEncoder(indent=2).iterencode(input):
        if text.tell() + len(piece) > MAX_SHOWN:
            return None
        text.write(piece)
    return text.getvalue()


def _in_foreground() -> bool:
    """To touch the terminal from the background would stop this process, and its limits with it."""
    with suppress(OSError):  # it is not our controlling terminal
        return os.tcgetpgrp(0) == os.getpgrp()
    return True


async def _on_screen(terminal: Terminal, question: _Question) -> str:
    """Nothing scrolls away unread, and the sandbox's words stay behind a margin."""
    rows, columns = terminal.window()
    subject = _rows(question.subject, columns)
    details = [f"| {row}" for row in _rows(question.details, max(columns - 2, 1))]
    room = max(rows - len(subject) - len(question.choices) - 5, 1)
    pages = [details[start : start + room] for start in range(0, len(details), room)] or [[]]
    for count, page in enumerate(pages, 1):
        more = {f"m{question.number}" if count == 1 else "": "the next page"}
        choices = question.choices if count == len(pages) else more | _REFUSING
        menu = [f"  {key or 'Enter':>5}  {means}" for key, means in choices.items()]
        place = f"(page {count} of {len(pages)}) " * (len(pages) > 1)
        heading = f"\x1b[2J\x1b[H\x1b[7m The host asks {place}\x1b[0m"
        await terminal.show("\r\n".join([heading, "", *subject, *page, "", *menu, "", ""]))
        if (answer := await _choice(terminal, choices)) in _REFUSING:
            break
    return answer


def _rows(text: str, width: int) -> list[str]:
    return [line[at : at + width] for line in text.split("\n") for at in range(0, len(line), width)]


async def _choice(terminal: Terminal, choices: Mapping[str, str]) -> str:
    """The first line that is one of them. Ctrl-C is "n", and so are too many wrong numbers."""
    line, unfinished, guesses = "", "", 0
    while True:
        await terminal.show(f"\r\x1b[KAllow it? Type one, and Enter: {line}")
        typed = unfinished[:4096] + (await terminal.keys()).decode("ascii", errors="ignore")
        # A sequence at the end may go on in the next read.
        unfinished = "".join(s[0] for s in _SEQUENCE.finditer(typed) if s.end() == len(typed))
        for key in _SEQUENCE.sub("", typed):
            if key == "\x03":
                return "n"
            if key not in "\r\n":
                line = line[:-1] if key in "\b\x7f" else (line + key.lower() * key.isalnum())[:20]
            elif line in choices:
                return line
            elif (guesses := guesses + any(map(str.isdigit, line))) == _GUESSES:
                return "n"
            else:
                line = ""
