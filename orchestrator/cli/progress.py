"""What `run` shows while it works."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from orchestrator.cli.output import note
from orchestrator.cli.questions import Questions
from orchestrator.text import one_line

if TYPE_CHECKING:
    from claude_agent_sdk import Message, PermissionResult, ToolPermissionContext
    from rich.live import Live

_WIDTH = 160


@contextmanager
def status_line(text: Callable[[], str]) -> "Iterator[Live | None]":
    """On a terminal, keep a line with a spinner below whatever is printed."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich.console import Console
    from rich.live import Live
    from rich.spinner import Spinner
    from rich.text import Text

    spinner = Spinner("dots")

    # The terminal wraps what is printed, so that it can be copied whole.
    console = Console(stderr=True, soft_wrap=True)

    def render() -> Text:
        line = Text(f"{spinner.render(time.monotonic())} {text()}")
        # A second row would not be erased. Rich's own width can come from a stale $COLUMNS.
        line.truncate((os.get_terminal_size(2).columns or console.width) - 1)
        return line

    with Live(
        get_renderable=render, console=console, transient=True, redirect_stdout=sys.stdout.isatty()
    ) as live:
        console.show_cursor()  # or a second Ctrl-C would leave it hidden
        yield live


class Progress:
    """Of one run, or of several attempts. Those are told apart by their index."""

    def __init__(self, attempts: int = 1) -> None:
        self._labels = [f"[{n}] " for n in range(1, attempts + 1)] if attempts > 1 else [""]
        self._showing, self._viewers = ExitStack(), 0
        self._started = time.monotonic()
        self._calls, self._call_ids = 0, set[str]()
        self._cost = 0.0
        self._line: Live | None = None
        self.questions = Questions(pause=self._paused)

    def __str__(self) -> str:
        seconds = time.monotonic() - self._started
        calls = f"{self._calls} tool call{'' if self._calls == 1 else 's'}"
        return f"{calls}, ${self._cost:.4f}, {seconds:.1f} s"

    @contextmanager
    def shown(self) -> Iterator[None]:
        if not self._viewers:
            self._line = self._showing.enter_context(status_line(self.__str__))
        self._viewers += 1
        try:
            yield
        finally:
            self._viewers -= 1
            if not self._viewers:
                self._showing.close()

    def on_event(self, index: int, event: dict[str, Any]) -> None:
        kind, data, label = event["kind"], event["data"], self._labels[index]
        if kind == "sandbox.ready":
            note(f"{label}Run {event['run']}, under {data['runtime']}.")
        elif kind == "model.reply":
            self._cost += float(data["cost_usd"])
        elif data.get("decision") == "deny" and kind != "network.request":  # the proxy logs its own
            what = data.get("tool") or "model request"
            note(one_line(f"{label}  denied {what}: {data.get('reason')}", 2 * _WIDTH), "yellow")

    def on_event_at_terminal(self, event: dict[str, Any]) -> None:
        """The interface shows the rest itself."""
        if event["kind"] == "tool.verdict" and not event["data"]["host_tool"]:
            self._call_ids.add(event["data"]["tool_use_id"])
            self._calls = len(self._call_ids)
        elif event["kind"] == "model.reply":
            self.on_event(0, event)

    def on_message(self, index: int, message: "Message") -> None:
        from claude_agent_sdk import AssistantMessage, SystemMessage, ToolUseBlock

        if isinstance(message, SystemMessage) and message.subtype == "api_retry":
            _note_retry(message.data)  # the gateway has said what failed
        for block in message.content if isinstance(message, AssistantMessage) else ():
            if isinstance(block, ToolUseBlock):
                self._calls += 1
                subject = next((v for v in block.input.values() if isinstance(v, str)), "")
                note(one_line(f"{self._labels[index]}  {block.name} {subject}", _WIDTH))

    async def ask(
        self, tool: str, input: dict[str, Any], context: "ToolPermissionContext"
    ) -> "PermissionResult":
        from claude_agent_sdk import PermissionResultAllow, PermissionResultDeny

        if await self.questions.may_call(tool, input):
            return PermissionResultAllow()
        return PermissionResultDeny(message="The user said no.")

    @contextmanager
    def _paused(self) -> Iterator[None]:
        if self._line:
            self._line.stop()
        try:
            yield
        finally:
            if self._line:
                self._line.start()
                self._line.console.show_cursor()


def _note_retry(claim: dict[str, Any]) -> None:
    match claim:
        case {"attempt": int(n), "max_retries": int(most), "retry_delay_ms": int(ms) | float(ms)}:
            note(one_line(f"  retry {n} of {most} in {-(-int(ms) // 1000)} s", _WIDTH), "yellow")
