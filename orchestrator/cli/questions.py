"""What the host asks the person at its terminal: may a tool be called, may a host be reached."""

import json
import re
import secrets
import termios
import textwrap
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import anyio

from orchestrator.cli import output, stdio
from orchestrator.cli.terminal import Terminal

_TOO_LATE_SECONDS = 1
# What a terminal sends for other keys than letters, for the mouse, and as answers to queries.
_SEQUENCE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]?|[\]P][^\x07\x1b]*\x07?|O?.?)", re.DOTALL)


class Questions:
    """One at a time. Each is in ASCII, in which nothing can hide or pose as other text."""

    def __init__(
        self,
        terminal: Terminal | None = None,
        pause: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        """`pause` stops whatever else draws on the terminal."""
        self._terminal, self._pause = terminal, pause
        self._asking = terminal.asking if terminal else anyio.Lock()
        self._unanswered = self._enough = False

    async def may_call(self, tool: str, input: dict[str, Any]) -> bool:
        text = f"The agent wants to call {json.dumps(tool)} with:\n{json.dumps(input, indent=2)}"
        async with self._asking:
            return await self._put(text, {"y": "yes"}) == "y"

    async def may_reach(self, host: str, port: int) -> str:
        text = (
            f"The sandbox wants to connect to {host}, port {port}. It could send its files there."
        )
        choices = {"o": "once", "r": "for the rest of the run"}
        async with self._asking:
            answer = "" if self._enough else await self._put(text, choices, "no to all")
        self._enough |= answer == "x"
        return {"o": "once", "r": "run"}.get(answer, "no")

    async def _put(self, text: str, allowing: Mapping[str, str], enough: str = "") -> str:
        """The letter of the choice, or anything else for no."""
        refusing = {"n": "no"} | ({"x": enough} if enough else {})
        if self._terminal and self._terminal.lent:
            with suppress(EOFError):
                async with self._terminal.taken_back():
                    return await _on_screen(self._terminal, text, allowing, refusing)
            return ""
        with output.held(), self._pause():
            output.note_now(text, "yellow")
            if enough:
                menu = (f"{key}: {means}" for key, means in {**allowing, **refusing}.items())
                output.note_now(", ".join(menu))
            answer = await self._read_line("/".join([*allowing, *refusing]).replace("n", "N"))
        return {"yes": "y", "once": "o", "run": "r"}.get(answer, answer)

    async def _read_line(self, letters: str) -> str:
        """What was typed before the question, or for one that was withdrawn, is no answer to it."""
        if self._unanswered:
            await anyio.sleep(_TOO_LATE_SECONDS)
        termios.tcflush(0, termios.TCIFLUSH)
        stdio.write(2, f"Allow it? [{letters}] ".encode())
        self._unanswered = True
        await anyio.wait_readable(0)
        self._unanswered = False
        return stdio.read(0, 4096).decode(errors="replace").strip().lower()


async def _on_screen(
    terminal: Terminal, text: str, allowing: Mapping[str, str], refusing: Mapping[str, str]
) -> str:
    """The sandbox chooses when this comes, and what the person was asked to type just before.

    So a yes needs a number that it has never seen.
    """
    number = 10 + secrets.randbelow(90)
    choices = {f"{key}{number}": means for key, means in allowing.items()} | dict(refusing)
    rows, columns = terminal.window()
    lines = [row for line in text.split("\n") for row in _cut(line, columns)]
    room = max(rows - len(choices) - 5, 1)
    heading = "\x1b[2J\x1b[H\x1b[7m The host asks \x1b[0m\r\n\n"
    while len(lines) > room:  # nothing may scroll away unread
        page, lines = "\r\n".join(lines[:room]), lines[room:]
        await terminal.show(f"{heading}{page}\r\n\n{len(lines)} more lines.\r\n")
        if (answer := await _line(terminal, "Enter to go on, n to refuse: ")) in refusing:
            return answer
    menu = [f"  {key:>3}  {means}" for key, means in choices.items()]
    await terminal.show(heading + "\r\n".join([*lines, "", *menu, "", ""]))
    while (answer := await _line(terminal, "Allow it? Type one, and Enter: ")) not in choices:
        pass
    return answer[0]


def _cut(line: str, columns: int) -> list[str]:
    return textwrap.wrap(line, columns, drop_whitespace=False, break_on_hyphens=False) or [""]


async def _line(terminal: Terminal, prompt: str) -> str:
    """Ctrl-C is "n"."""
    typed = ""
    while True:
        line = ""
        for key in _SEQUENCE.sub("", typed):
            if key in "\r\n\x03":
                return "n" if key == "\x03" else line.strip().lower()
            line = line[:-1] if key in "\b\x7f" else (line + key * key.isalnum())[:20]
        await terminal.show(f"\r\x1b[K{prompt}{line}")
        typed = typed[-4096:] + (await terminal.keys()).decode("ascii", errors="ignore")
