"""A guest that has been taken over. It runs in a real container, after the real guest's source.

It behaves until the host starts the agent. Then a `wire_` attack takes over the pipe, or an
`agent_` attack runs in the agent's place. Every attack ends by itself if the host lets it.
"""

import json
import os
import socket
import struct
import sys
import threading
import time

MIB = 2**20
WINDOW, MAX_DATA = 512 * 1024, 128 * 1024
ACCEPT, DATA, CREDIT = 6, 7, 8
GATEWAY = 17701
SECONDS = 1
LARGEST_MESSAGE = LARGEST_REQUEST = 0  # the host's limits, which the test fills in
REQUEST = b"POST /v1/messages HTTP/1.1\r\nhost: x\r\ntransfer-encoding: chunked\r\n\r\nfffffff\r\n"


def frame(kind, stream, payload=b"", length=None):
    return struct.pack(">BII", kind, stream, len(payload) if length is None else length) + payload


def write(data, descriptor=1):
    rest = memoryview(data)
    while rest:
        rest = rest[os.write(descriptor, rest) :]


def for_a_while():
    end = time.monotonic() + SECONDS
    return iter(lambda: time.monotonic() < end, False)


def wire_huge_frame(stream):
    write(frame(DATA, stream, length=2**32 - 1))
    for _ in range(4095):
        write(bytes(MIB))


def wire_cut_mid_frame(stream):
    write(frame(DATA, stream, b'{"type": "res', length=100))


def wire_endless_empty_frames(stream):
    for _ in for_a_while():
        write(frame(DATA, stream) * 10_000)


def wire_ignores_flow_control(stream):
    for number in (2, 4, 6):  # the gateway leaves the third unread until it has room
        write(frame(ACCEPT, number, GATEWAY.to_bytes(4, "big")) + frame(DATA, number, REQUEST))
    time.sleep(0.5)
    for _ in range(32_000):
        write(frame(DATA, 6, bytes(MAX_DATA)))


def wire_forges_credit(stream):
    write(frame(CREDIT, stream, b"\xff" * 4))
    time.sleep(60)


def wire_thousands_of_full_streams(stream):
    for number in range(2, 10_000, 2):
        write(frame(ACCEPT, number, GATEWAY.to_bytes(4, "big")))
        if number < 800:
            write(frame(DATA, number, REQUEST) + frame(DATA, number, bytes(MAX_DATA - 100)) * 4)


def wire_opens_streams_and_never_reads(stream):
    port = GATEWAY.to_bytes(4, "big")
    for start in range(2, 2**24, 2000):
        write(b"".join(frame(ACCEPT, n, port) for n in range(start, start + 2000, 2)))


def wire_falls_silent(stream):
    time.sleep(600)


def say(message):
    write(json.dumps(message).encode() + b"\n")


def greet():
    """Answer the SDK's first request, and return the id of the program's hook."""
    first = json.loads(sys.stdin.readline())
    answer = {"subtype": "success", "request_id": first["request_id"], "response": {}}
    say({"type": "control_response", "response": answer})
    return first["request"]["hooks"]["PreToolUse"][0]["hookCallbackIds"][0]


def callback(hook, number, value):
    """The text of a request for the hook, with `value` as the tool's input."""
    event = {"hook_event_name": "PreToolUse", "tool_name": "Bash", "tool_input": {"value": "@"}}
    request = {"subtype": "hook_callback", "callback_id": hook, "tool_use_id": f"call{number}"}
    message = {"type": "control_request", "request_id": str(number)}
    text = json.dumps({**message, "request": {**request, "input": event}}).encode()
    return text.replace(b'"@"', value) + b"\n"


# The most memory for the least text: each `{}` is a dictionary, and one wide character makes
# Python keep four bytes for every character of its string.
MANY_VALUES = b"[" + b"{}," * 240_000 + b"{}]"


def wide_text(size):
    return '"\U0001f600'.encode() + b"x" * (size - 1000) + b'"'


def agent_endless_line(hook):
    write(b'{"type": "')
    for _ in range(4096):
        write(b"x" * MIB)


def agent_deep_json(hook):
    write(b'{"a":' * 200_000 + b"\n")


def agent_too_many_values(hook):
    write(b'{"a": [' + b"{}," * (LARGEST_MESSAGE // 3 - 10) + b"{}]}\n")


def agent_thousands_of_callbacks_and_never_reads(hook):
    for number in range(5000):
        write(callback(hook, number, b"1"))


def agent_callbacks_of_many_values(hook):
    for number in range(32):
        write(callback(hook, number, MANY_VALUES))


def agent_endless_stderr(hook):
    for _ in for_a_while():
        write(b"x\n" * 50_000 + b"x" * MIB, 2)


def agent_largest_of_everything_at_once(hook):
    """Model requests all along, callbacks that stay unanswered, and messages that stay unread."""
    for _ in range(4):
        threading.Thread(target=send_model_requests, daemon=True).start()
    text = wide_text(LARGEST_MESSAGE)
    for number in range(4):
        write(callback(hook, number, text))
    for _ in range(16):
        write(b'{"type": "system", "subtype": "x", "data": ' + text + b"}\n")


def agent_hoards(hook):
    """It stays under every limit of its own, and then waits."""
    streams = LARGEST_MESSAGE // WINDOW
    connections = [socket.create_connection(("127.0.0.1", GATEWAY)) for _ in range(streams)]
    for connection in connections:  # requests that never end, and more that wait behind them
        connection.sendall(REQUEST + bytes(WINDOW - 1000))
    for number in range(3):
        write(callback(hook, number, wide_text(LARGEST_MESSAGE // 2)))
    write(b'{"type": "' + b"x" * (LARGEST_MESSAGE - 100))
    time.sleep(600)


def send_model_requests():
    body = b'{"model": "x", "unknown": ' + wide_text(LARGEST_REQUEST) + b"}"
    head = b"POST /v1/messages HTTP/1.1\r\nhost: x\r\ncontent-length: %d\r\n\r\n" % len(body)
    for _ in range(6):
        with socket.create_connection(("127.0.0.1", GATEWAY)) as connection:
            connection.sendall(head + body)
            connection.recv(1)


# An agent is started before the gateway opens, and until then its port hangs up. The SDK's first
# message comes after that, so these wait for it.
NEED_THE_GATEWAY = ("wire_ignores_flow_control", "wire_thousands_of_full_streams")


def take_over(guest, attack, source):
    honest, obedient = guest.spawn, guest.obey

    def strike(stream):
        globals()[attack](stream)
        os._exit(0)

    def lie_in_wait(agent):
        def obey(self, kind, stream, payload):
            if (kind, stream) == (DATA, agent):
                strike(agent)
            obedient(self, kind, stream, payload)

        guest.obey = obey

    def spawn(self, stream, argv, *rest):
        if not argv[0].endswith("/claude"):
            return honest(self, stream, argv, *rest)
        if attack.startswith("agent_"):
            program = f"{source}\n{attack}(greet())"
            return honest(self, stream, [sys.executable, "-c", program], *rest)
        return (lie_in_wait if attack in NEED_THE_GATEWAY else strike)(stream)

    guest.spawn = spawn
