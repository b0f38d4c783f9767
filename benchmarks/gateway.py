"""What the gateway adds to the time until a reply's first byte, in a growing conversation.

The same client, in a process of its own, asks the scripted model directly and through a real
gateway, in turns. The gateway screens, reserves, records and meters as it does in a run.
"""

import asyncio
import itertools
import json
import multiprocessing
import operator
import socket
import statistics
import sys
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import aclosing, asynccontextmanager
from http.client import HTTPConnection
from typing import Any

import anyio
import httpx2
from anyio.abc import SocketAttribute, SocketStream

from benchmarks.setting import clean_state
from orchestrator.config import SandboxConfig
from orchestrator.egress import http
from orchestrator.errors import Status
from orchestrator.gateway.server import Gateway
from orchestrator.principal import Principal
from orchestrator.records.runs import RunStore
from orchestrator.testing import ScriptedModel
from orchestrator.wire.memory import MemoryShare

CASES: dict[str, dict[str, Any] | None] = {
    "A relay that checks nothing": None,
    "The gateway, no cap": {},
    "Run and tenant caps": {"run_usd": 1000, "tenant_usd_per_day": 10_000},
    "A cap that lowers max_tokens": {"run_usd": 2},
}
TARGETS = {55_000: 2, 550_000: 5}  # milliseconds, with no cap
_TURNS = 50


def conversation(size: int) -> Iterator[bytes]:
    """Requests shaped like Claude Code's, from 0.9 of this size to 1.1.

    Each adds a tool call and its result, which takes the cache marker.
    """
    field = {"type": "string", "description": "What the field is for \u2014 in a sentence. " * 2}
    schema = {"type": "object", "properties": {f"field_{n}": field for n in range(6)}}
    tools = [
        {"name": f"Tool{n}", "description": "How to use it.\n" * 55, "input_schema": schema}
        for n in range(20)
    ]
    messages = [{"role": "user", "content": [{"type": "text", "text": "Be careful. " * 800}]}]
    body = {"model": "claude-opus-5-6", "messages": messages, "tools": tools}
    body |= {"max_tokens": 128_000, "stream": True}
    while True:
        name = uuid.uuid4().hex
        call = {"type": "tool_use", "id": name, "name": "Tool1", "input": {"field_1": name}}
        result = {"type": "tool_result", "tool_use_id": name, "content": 'print("x")\n' * 50}
        messages.append({"role": "assistant", "content": [call]})
        messages.append({"role": "user", "content": [result]})
        result["cache_control"] = {"type": "ephemeral"}
        data = json.dumps(body, ensure_ascii=False, separators=(",", ":")).encode()
        del result["cache_control"]
        if len(data) > 1.1 * size:
            return
        if len(data) > 0.9 * size:
            yield data


def first_bytes(ports: list[int], size: int, rounds: int) -> list[list[float]]:
    """For each port, the milliseconds from sending each request to its first event.

    Each conversation's first request is all new to the gateway, so those are timed apart, last.
    """
    connections = [HTTPConnection("127.0.0.1", port) for port in ports]
    times: list[list[float]] = [[], [], [], []]
    while len(times[0]) < rounds:
        for number, body in enumerate(list(conversation(size))[:_TURNS]):
            for connection, taken in zip(
                connections, times[:2] if number else times[2:], strict=True
            ):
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
    with ScriptedModel(["Hello"] * 1000) as model:
        ports.put(int(model.url.rpartition(":")[2]))
        while True:
            time.sleep(1)
            model.requests.clear()


@asynccontextmanager
async def bare_relay(url: str) -> AsyncIterator[Callable[[SocketStream], Awaitable[None]]]:
    """The floor: the gateway's HTTP server and client, with nothing between them."""

    async def answer(exchange: http.Exchange) -> None:
        body = b"".join([piece async for piece in exchange.body()])
        request = httpx2.Request("POST", url + exchange.target, content=body)
        async with aclosing(await transport.handle_async_request(request)) as reply:
            await exchange.start(reply.status_code, [])
            async for chunk in reply.aiter_bytes():
                await exchange.send(chunk)
        await exchange.end()

    async with httpx2.AsyncHTTPTransport() as transport:
        yield lambda stream: http.serve(stream, answer)


@asynccontextmanager
async def gateway(
    url: str, budget: dict[str, Any]
) -> AsyncIterator[Callable[[SocketStream], Awaitable[None]]]:
    config = SandboxConfig.model_validate({"budget": budget})
    run = RunStore(config.records).begin(Principal(user="benchmark", tenant="benchmark"))
    async with Gateway(config, run, print, MemoryShare(config.limits)) as real:
        await real.check({"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": "sk-ant-made-up-key"})
        yield real.serve
    run.finish(Status.DONE)


async def measure(
    budget: dict[str, Any] | None,
    model_port: int,
    size: int,
    rounds: int,
    client: ProcessPoolExecutor,
) -> list[list[float]]:
    async def serve(stream: SocketStream) -> None:
        async with stream:
            await answer(stream)

    url = f"http://127.0.0.1:{model_port}"
    between = bare_relay(url) if budget is None else gateway(url, budget)
    listener = await anyio.create_tcp_listener(local_host="127.0.0.1", family=socket.AF_INET)
    async with between as answer, listener, anyio.create_task_group() as tasks:
        tasks.start_soon(listener.serve, serve)
        ports = [model_port, listener.extra(SocketAttribute.local_port)]
        times = await asyncio.wrap_future(client.submit(first_bytes, ports, size, rounds))
        tasks.cancel_scope.cancel()
    return times


def main() -> None:
    rounds = 20 if "--quick" in sys.argv else 300
    processes = multiprocessing.get_context("spawn")
    ports: multiprocessing.Queue[int] = processes.Queue()
    processes.Process(target=serve_model, args=[ports], daemon=True).start()
    model_port = ports.get()
    print(
        "| Request | Between | Direct | Added | 95th percentile | Target | Added, if all is new |"
    )
    print("|---|---|--:|--:|--:|--:|--:|")
    with clean_state(), ProcessPoolExecutor(1, processes) as client:
        for (size, target), (name, budget) in itertools.product(TARGETS.items(), CASES.items()):
            times = asyncio.run(measure(budget, model_port, size, rounds, client))
            added, first = (list(map(operator.sub, times[n + 1], times[n])) for n in (0, 2))
            figures = [*map(statistics.median, (times[0], added))]
            figures += [statistics.quantiles(added, n=20)[-1], statistics.median(first)]
            cells = [f"{figure:.1f} ms" for figure in figures]
            cells.insert(3, f"{target} ms" if budget == {} else "")
            print(f"| {size // 1000} kB | {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
