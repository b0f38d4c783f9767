"""How long one sandbox's huge message holds up another: `python -m benchmarks.neighbours`.

A command writes the message where the binary writes its own. Meanwhile a separate process sends
one byte after another to an echo server in the neighbour, and notes the slowest round trip.
"""

import asyncio
import json
import multiprocessing
import socket
import statistics
import sys
import time

from claude_agent_sdk import AssistantMessage, ClaudeAgentOptions

from benchmarks.setting import clean_state, model_apart
from orchestrator import Sandbox
from orchestrator.guard.gate.hooks import POLICY_HOOK

TARGET_MS = 50
ECHO = """
import socket
with socket.create_server(("127.0.0.1", 7000)) as server:
    while True:
        peer, _ = server.accept()
        while peer.send(peer.recv(1)):
            pass
"""
# It waits until the binary is silent, and then for the host to have dealt with the message.
FORGE = "sleep 0.5; cat /tmp/message > /proc/$PPID/fd/1; sleep 1"
CODE = 'def pair(x, y):\n    return {"both": [x, y]}  # as a list\n'
SESSION = "00000000-0000-4000-8000-000000000000"


def said(value):
    call = {"type": "tool_use", "id": "huge", "name": "Huge", "input": {"value": value}}
    return {"type": "assistant", "message": {"model": "huge", "content": [call]}}


def messages(size):
    code = CODE * (size // len(json.dumps(CODE)[1:-1]))
    yield "None, for a baseline", said("")
    yield "Text", said(code)
    yield "Text with an emoji, which Python keeps at four times the size", said(code + "\U0001f600")
    yield "Short strings, nearly as many as are allowed", said(["x" * 98] * (size // 102))
    path = f"/home/agent/.claude/projects/-workspace/{SESSION}.jsonl"
    mirrored = {"type": "transcript_mirror", "filePath": path, "entries": [{"text": code}]}
    yield "Text for the transcript", mirrored
    event = {"hook_event_name": "PreToolUse", "tool_name": "Write", "tool_input": {"content": code}}
    request = {"subtype": "hook_callback", "callback_id": POLICY_HOOK.id, "tool_use_id": "huge"}
    asked = {"type": "control_request", "request_id": "huge", "request": request | {"input": event}}
    yield "A tool's input, far longer than a model can write", asked


def slowest_round_trip(port, pipe):
    """Between each two words from `pipe`."""
    with socket.create_connection(("127.0.0.1", port)) as peer:
        while pipe.recv():
            slowest = 0
            while not pipe.poll(0.001):
                began = time.perf_counter()
                peer.send(b".")
                assert peer.recv(1)
                slowest = max(slowest, time.perf_counter() - began)
            pipe.send(pipe.recv() and slowest)


async def stall(message, pinger):
    line = json.dumps(message, ensure_ascii=False).encode() + b"\n"
    async with Sandbox() as box, box.client(ClaudeAgentOptions(allowed_tools=["Bash"])) as client:
        await box.write_file("/tmp/message", line)
        await client.query("Go")
        models = []
        async for each in client.receive_response():
            if isinstance(each, AssistantMessage):
                if not models:  # it asks for the command
                    pinger.send(True)
                models.append(each.model)
        pinger.send(True)
        assert ("huge" in models) == (message["type"] == "assistant")
        return await asyncio.to_thread(pinger.recv) * 1000


async def main(size, rounds):
    print(f"| Message of {size // 10**6} MB | Worst stall, median | Of all rounds | Target |")
    print("|---|--:|--:|--:|")
    processes = multiprocessing.get_context("spawn")
    async with Sandbox() as neighbour, neighbour.publish(7000) as port:
        echo = asyncio.create_task(neighbour.exec(["python3", "-c", ECHO]))
        await asyncio.sleep(1)
        ours, theirs = processes.Pipe()
        pinger = processes.Process(target=slowest_round_trip, args=(port, theirs), daemon=True)
        pinger.start()
        await stall(said(""), ours)  # by its end the pinger has done its imports
        for name, message in messages(size):
            stalls = [await stall(message, ours) for _ in range(rounds)]
            figures = f"{statistics.median(stalls):.0f} ms | {max(stalls):.0f} ms | {TARGET_MS} ms"
            print(f"| {name} | {figures} |", flush=True)
        ours.send(False)
        echo.cancel()
        await asyncio.wait([echo])


if __name__ == "__main__":
    with clean_state(), model_apart(f'[ToolUse("Bash", {{"command": {FORGE!r}}}), "Done"]'):
        asyncio.run(main(*((10**6, 1) if "--quick" in sys.argv else (50 * 10**6, 3))))
