"""What the gateway adds to the time until a reply's first byte, for a 50 kB request.

The same client, in a process of its own, asks the scripted model directly and through a real
gateway, in turns. The gateway screens, reserves, records and meters as it does in a run.
"""

import asyncio
import json
import multiprocessing
import socket
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from http.client import HTTPConnection
from typing import Any

import anyio
from anyio.abc import SocketAttribute, SocketStream

from benchmarks.setting import clean_state
from orchestrator.config import SandboxConfig
from orchestrator.errors import Status
from orchestrator.gateway.server import Gateway
from orchestrator.principal import Principal
from orchestrator.records.runs import RunStore
from orchestrator.testing import ScriptedModel
from orchestrator.wire.memory import MemoryShare

CASES: dict[str, dict[str, Any]] = {
    "No cap": {},
    "Run and tenant caps": {"run_usd": 1000, "tenant_usd_per_day": 10_000},
    "A cap that lowers max_tokens": {"run_usd": 2},
}


def request_body() -> bytes:
    """Shaped like Claude Code's first request: mostly tools, and a system prompt."""
    field = {"type": "string", "description": "What the field is for \u2014 in a sentence. " * 3}
    schema = {"type": "object", "properties": {f"field_{n}": field for n in range(6)}}
    tools = [
        {"name": f"Tool{n}", "description": "How to use it.\n" * 85, "input_schema": schema}
        for n in range(20)
    ]
    body = {
        "model": "claude-opus-5-6",
        "max_tokens": 128_000,
        "stream": True,
        "system": [{"type": "text", "text": "Be careful. " * 380}],
        "messages": [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}],
        "tools": tools,
    }
    return json.dumps(body, ensure_ascii=False).encode()


def first_bytes(ports: list[int], rounds: int) -> list[list[float]]:
    """For each port, the milliseconds from sending each request to its first event."""
    body = request_body()
    connections = [HTTPConnection("127.0.0.1", port) for port in ports]
    times: list[list[float]] = [[] for _ in ports]
    for _ in range(rounds):
        for connection, taken in zip(connections, times, strict=True):
            started = time.perf_counter()
            connection.request("POST", "/v1/messages?beta=true", body)
            reply = connection.getresponse()
            reply.read(1)
            taken.append((time.perf_counter() - started) * 1000)
            if b"message_stop" not in reply.read():
                raise RuntimeError(f"The request failed with {reply.status}.")
            time.sleep(0.005)  # an agent does not ask again at once
    return times


def serve_model(ports: "multiprocessing.Queue[int]") -> None:
    with ScriptedModel(["Hello"]) as model:
        ports.put(int(model.url.rpartition(":")[2]))
        while True:
            time.sleep(1)
            model.requests.clear()


async def measure(
    budget: dict[str, Any], model_port: int, rounds: int, client: ProcessPoolExecutor
) -> list[list[float]]:
    config = SandboxConfig.model_validate({"budget": budget})
    run = RunStore(config.records).begin(Principal(user="benchmark", tenant="benchmark"))
    gateway = Gateway(config, run, print, MemoryShare(config.limits))
    url = f"http://127.0.0.1:{model_port}"
    await gateway.check({"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": "sk-ant-made-up-key"})

    async def serve(stream: SocketStream) -> None:
        async with stream:
            await gateway.serve(stream)

    listener = await anyio.create_tcp_listener(local_host="127.0.0.1", family=socket.AF_INET)
    async with gateway, listener, anyio.create_task_group() as tasks:
        tasks.start_soon(listener.serve, serve)
        ports = [model_port, listener.extra(SocketAttribute.local_port)]
        times = await asyncio.wrap_future(client.submit(first_bytes, ports, rounds))
        tasks.cancel_scope.cancel()
    run.finish(Status.DONE)
    return times


def main() -> None:
    rounds = 20 if "--quick" in sys.argv else 500
    processes = multiprocessing.get_context("spawn")
    ports: multiprocessing.Queue[int] = processes.Queue()
    processes.Process(target=serve_model, args=[ports], daemon=True).start()
    model_port = ports.get()
    print(f"A request of {len(request_body()):,} bytes, {rounds} times; milliseconds.\n")
    print("| Budget | Direct | Through the gateway | Added, median | Added, 95th percentile |")
    print("|---|---|---|---|---|")
    with clean_state(), ProcessPoolExecutor(1, processes) as client:
        for name, budget in CASES.items():
            direct, through = asyncio.run(measure(budget, model_port, rounds, client))
            added = [slow - quick for quick, slow in zip(direct, through, strict=True)]
            figures = [*map(statistics.median, (direct, through, added))]
            figures.append(statistics.quantiles(added, n=20)[-1])
            print(f"| {name} | {' | '.join(f'{figure:.2f}' for figure in figures)} |")


if __name__ == "__main__":
    main()
