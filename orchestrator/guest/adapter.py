"""Speaks the SDK's protocol on stdio for a Claude Code that is in a terminal, and so does not.

The binary posts its hooks and its calls to host servers here, and they go to the host as the
requests that it would have made itself. Its transcript goes along as it grows. So the host has one
gate for both, and trusts this no more than the binary. It must run on Python 3.8.
"""

import glob
import itertools
import json
import os
import queue
import sys
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Dict  # noqa: UP035
from urllib.parse import unquote

Json = Dict[str, Any]  # noqa: UP006

SWEEP_SECONDS = 0.1  # as often as the binary writes


class Host:
    def __init__(self) -> None:
        self.hooks: Json = {}
        self._ids = map(str, itertools.count())
        self._waiting: dict[str, queue.SimpleQueue[Json]] = {}
        self._writing = threading.Lock()

    def tell(self, **message: object) -> None:
        with self._writing:
            print(json.dumps(message), flush=True)

    def ask(self, **request: object) -> Json:
        """Raises LookupError with the host's reason, if it gives no answer."""
        number = next(self._ids)
        answers = self._waiting[number] = queue.SimpleQueue()
        self.tell(type="control_request", request_id=number, request=request)
        answer = answers.get()
        if answer["subtype"] != "success":
            raise LookupError(answer["error"])
        return dict(answer["response"])

    def listen(self) -> None:
        for message in map(json.loads, sys.stdin):
            if message["type"] == "control_response":
                self._waiting.pop(message["response"]["request_id"]).put(message["response"])
            else:  # the only request is `initialize`
                self.hooks = message["request"]["hooks"]
                ready = {"subtype": "success", "request_id": message["request_id"]}
                self.tell(type="control_response", response=ready)


class Transcripts:
    """Sends each entry once. The binary mostly appends, but it also takes lines out."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._read: dict[str, tuple[int, bytes]] = {}  # how far, and the line that ends there
        self._sent: set[tuple[str, int]] = set()
        self._described: set[str] = set()
        self._sweeping = threading.Lock()
        for path in self._paths():  # these came from the host
            self._news(path)

    def follow(self) -> None:
        while True:
            time.sleep(SWEEP_SECONDS)
            self.sweep()

    def sweep(self) -> None:
        with self._sweeping:
            for path in self._paths():
                with suppress(OSError):
                    for entry in self._news(path):  # one by one, as a message has a limit
                        self._host.tell(type="transcript_mirror", filePath=path, entries=[entry])

    def _paths(self) -> "list[str]":
        return glob.glob(os.path.expanduser("~/.claude/projects/*/**/*.jsonl"), recursive=True)

    def _news(self, path: str) -> "list[Json]":
        end, last = self._read.get(path, (0, b""))
        entries = []
        with open(path, "rb") as file:
            file.seek(end - len(last))
            rewritten = file.read(len(last)) != last
            if rewritten:
                end, last = file.seek(0), b""
            for line in itertools.takewhile(lambda line: line.endswith(b"\n"), file):
                end, last = end + len(line), line
                if not (rewritten and (path, hash(line)) in self._sent):
                    self._sent.add((path, hash(line)))
                    with suppress(ValueError):
                        entries.append(json.loads(line))
        self._read[path] = end, last
        if "/subagents/" in path and path not in self._described:
            with suppress(OSError, ValueError), open(path[:-5] + "meta.json", "rb") as described:
                entries.append({**json.load(described), "type": "agent_metadata"})
                self._described.add(path)
        return entries


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, port: int) -> None:
        super().__init__(("127.0.0.1", port), Handler)
        self.host = Host()
        self.transcripts = Transcripts(self.host)

    def hook(self, event: Json) -> Json:
        name, call = event["hook_event_name"], event.get("tool_use_id")
        self.transcripts.sweep()
        if name == "UserPromptSubmit":
            self.host.tell(type="prompt", message={"content": event["prompt"]})
        elif name == "Stop":
            answer = event.get("last_assistant_message")
            self.host.tell(type="result", subtype="success", is_error=False, result=answer)
        elif name == "PostToolUse":  # the transcript has it too, but too late for a checkpoint
            ended = {"type": "tool_result", "tool_use_id": call}
            self.host.tell(type="user", message={"content": [ended]})
        output: Json = {}
        for entry in self.host.hooks.get(name, ()):
            for callback in entry["hookCallbackIds"]:
                about = {"callback_id": callback, "tool_use_id": call, "input": event}
                output.update(self.host.ask(subtype="hook_callback", **about))
        specific = output.get("hookSpecificOutput", {})
        if specific.get("permissionDecision") == "ask":  # only an answer on the host counts there
            about = {"tool_name": event["tool_name"], "input": event["tool_input"]}
            answer = self.host.ask(subtype="can_use_tool", tool_use_id=call, **about)
            specific["permissionDecision"] = answer["behavior"]
            specific["permissionDecisionReason"] = answer.get("message", "")
        return output

    def call(self, server: str, message: Json) -> Json:
        answer = self.host.ask(subtype="mcp_message", server_name=server, message=message)
        return dict(answer["mcp_response"])


class Handler(BaseHTTPRequestHandler):
    server: Server
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self) -> None:
        message = json.loads(self.rfile.read(int(self.headers["content-length"])))
        try:
            if self.path == "/hook":
                self.reply(200, self.server.hook(message))
            else:
                answer = self.server.call(unquote(self.path[len("/mcp/") :]), message)
                self.reply(*((200, answer) if "id" in message else (202, None)))
        except LookupError as refusal:
            self.reply(502, str(refusal))

    def do_GET(self) -> None:
        self.reply(405, None)  # a host server sends nothing unasked

    def reply(self, status: int, value: object) -> None:
        body = b"" if value is None else json.dumps(value).encode()
        with suppress(ConnectionError):  # the user has interrupted the call
            self.send_response(status)
            self.send_header("content-type", "application/json")
            self.send_header("content-length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, format: str, *args: object) -> None:
        pass


def main(port: int) -> None:
    server = Server(port)
    for job in server.serve_forever, server.transcripts.follow:
        threading.Thread(target=job, daemon=True).start()
    server.host.listen()
    server.transcripts.sweep()
    os._exit(0)


if __name__ == "__main__":
    main(int(sys.argv[1]))
