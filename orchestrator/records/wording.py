"""Records in words, the same for the terminal and the report. The words are still untrusted.

A trail that is shown may have been edited, so nothing here counts on a field's presence or type.
"""

import json
import shlex
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from orchestrator.guard.trail import Event

# The argument that says most about a built-in tool's call.
_MAIN_ARGUMENTS = ("command", "file_path", "notebook_path", "pattern", "url", "description")
# For each kind of event, its title and its detail, with the event's fields in braces.
_WORDS = {
    "run.started": ("Run started", "{workspace}"),
    "sandbox.ready": ("Sandbox ready", "{backend}, {runtime}"),
    "setup.started": ("Set-up step {step}", "{command}"),
    "setup.stored": ("Set-up step {step} stored", ""),
    "setup.used": ("Set-up in place", "made by run {made_by}"),
    "service.started": ("Service {name}", "{image} at localhost:{port}"),
    "service.connection": ("Connection to {name}", ""),
    "service.ended": ("Service {name} ended", "exit {exit_code}"),
    "port.published": ("Port {port} published", "at 127.0.0.1:{host_port}"),
    "network.answer": ("Asked about {host}:{port}", "{answer}"),
    "host_server.started": ("Host server {name}", "{program}"),
    "workspace.saved": ("First checkpoint", ""),
    "checkpoint.last": ("Last checkpoint", "{calls_saved} of {calls_made} calls"),
    "verify.started": ("Verification started", "in a fresh sandbox"),
    "agent.prompt": ("Prompt", "{prompt}"),
    "agent.result": ("Agent finished", "{subtype}"),
}


@dataclass(frozen=True)
class Summary:
    title: str
    detail: str = ""
    decision: str = ""
    reason: str = ""


def summarise(event: Event) -> Summary:
    data = {name: value for name, value in event["data"].items() if value is not None}

    def text(name: str) -> str:
        return str(data.get(name, ""))

    match event["kind"]:
        case kind if kind in _WORDS:
            title, detail = (each.format_map(defaultdict(str, data)) for each in _WORDS[kind])
        case "workspace.loaded":
            title, detail = "Workspace loaded", count(data.get("files"), "file")
            if data.get("withheld"):
                detail += f", {count(data['withheld'], 'path')} withheld"
        case "conversation.rewound":
            title, detail = "Conversation rewound", count(data.get("calls_lost"), "call") + " lost"
        case "tool.verdict":
            title, detail = text("tool"), call_in_words(text("tool"), data.get("input"))
        case "model.request":
            title, detail = "Model request", text("model") or text("path")
            if isinstance(missing := data.get("left_out"), list):
                detail += f", without {', '.join(map(str, missing))}"
        case "model.reply":
            title, detail = "Model reply", f"status {text('status')}, {money(data.get('cost_usd'))}"
            if "recording_sha256" in data:
                detail = f"step {text('step')} of a recording"
            if data.get("stop_reason") == "refusal":
                detail += ", refused by the model"
        case "network.request":
            title = text("method")
            detail = f"{text('host')}:{text('port')}{text('path')}" if "host" in data else ""
        case "command.started" | "command":
            title = "Command" if "exit_code" in data else "Command started"
            detail = command_in_words(data.get("argv", ""))
            if "exit_code" in data:
                detail += f"  (exit {text('exit_code')})"
        case "agent.commits":
            title, detail = "Commits inside", count(data.get("messages"), "commit")
        case "verify.ended":
            title = "Verification " + ("passed" if data.get("passed") is True else "failed")
            detail = command_in_words(data.get("argv"))
        case "run.ended":
            title, detail = "Run ended", ": ".join(filter(None, [text("status"), text("error")]))
        case other:
            title, detail = other, json.dumps(data, ensure_ascii=False)
    return Summary(title, detail, text("decision"), text("reason"))


def money(usd: object) -> str:
    if not isinstance(usd, int | float):
        return "-"
    return f"${usd:.4f}" if 0 < usd < 1 else f"${usd:,.2f}"


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes} min {seconds} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def size(length: object) -> str:
    if not isinstance(length, int):
        return "-"
    unit = min(max(length.bit_length() - 1, 0) // 10, 4)
    return f"{round(length / 1024**unit, 1):g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[unit]}"


def count(things: object, noun: str) -> str:
    number = len(things) if isinstance(things, list | tuple | dict) else things or 0
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def command_in_words(argv: object) -> str:
    """A shell command of a task's, as the user wrote it. Any other, as a shell would take it."""
    match argv:
        case ["/bin/sh", "-c", str(script)] if script.startswith("exec 2>&1\n"):
            return script.partition("\n")[2]
    return _joined(argv)


def _joined(argv: object) -> str:
    return shlex.join(map(str, argv)) if isinstance(argv, list) else str(argv)


def call_in_words(tool: str, arguments: Any) -> str:
    if isinstance(arguments, dict) and not tool.startswith("mcp__"):
        for name in _MAIN_ARGUMENTS:
            if name in arguments:
                return str(arguments[name])
    return json.dumps(arguments, ensure_ascii=False)
