"""The host's handle on the guest: starts processes inside and takes connections from there.

The guest's source is the first thing sent down the pipe, so it always matches the host's and an
image needs none of our code.
"""

import logging
import marshal
import math
import signal
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, closing, suppress
from typing import Self

import anyio
from anyio.abc import ByteStream, TaskGroup

from orchestrator.config.limits import Limits
from orchestrator.errors import LimitError, OrchestratorError, SandboxError
from orchestrator.layout import HOME, HOSTNAME, PYTHON, USER, WORKSPACE
from orchestrator.tasks import background, stage
from orchestrator.wire import frames, programs
from orchestrator.wire.frames import FrameError
from orchestrator.wire.memory import MemoryShare
from orchestrator.wire.pipe import Pipe, Stream
from orchestrator.wire.process import Completed, PipeEnded, Process, Window

log = logging.getLogger(__name__)

Handler = Callable[[ByteStream], Awaitable[None]]

_LOADER = """\
import marshal, sys
modules, lifetime = marshal.load(sys.stdin.buffer)
for name, source in modules:
    module = sys.modules[name] = type(sys)(name)
    exec(compile(source, name, "exec"), vars(module))
module.main(lifetime)
"""
_MODULES = (  # each after those that it imports
    "orchestrator.wire.frames",
    "orchestrator.guest.copier",
    "orchestrator.guest.terminal",
    "orchestrator.guest.main",
)
BOOT_COMMAND = [PYTHON, *programs.FLAGS, _LOADER]
OWN_TOOLS = {"PATH": "/usr/bin:/bin"}
"""For the host's own commands, whatever a user or a set-up step has done to PATH."""

LOOPBACK = ("127.0.0.1", "::1")

_BOOT_SECONDS = 60  # it takes well under one, unless very many start at once
_MARSHAL_VERSION = 4  # every Python since 3.4 reads it; only the guest ever unmarshals


class Guest:
    def __init__(self, carrier: ByteStream, limits: Limits, tasks: TaskGroup) -> None:
        self.python = PYTHON
        self.cwd = WORKSPACE
        self.environment = {
            "HOME": HOME,
            "HOSTNAME": HOSTNAME,
            "LANG": "C.UTF-8",
            "LOGNAME": USER,
            "SHELL": "/bin/bash",
            "USER": USER,
        }
        """What every process gets on top of the image's variables: at first, what a login sets."""
        self.memory = MemoryShare(limits)
        self._limits = limits
        self._tasks = tasks
        self._ready = anyio.Event()
        self._processes: dict[int, Process] = {}
        self._handlers: dict[int, Handler] = {}
        self._connections: set[anyio.CancelScope] = set()
        self._next_stream = 1
        self._last_connection = 0
        self._warned = False
        self._pipe = Pipe(carrier, self._on_frame, self.memory)

    @classmethod
    @asynccontextmanager
    async def boot(
        cls, carrier: ByteStream, limits: Limits, *, lifetime: float
    ) -> AsyncIterator[Self]:
        """Start the guest in a container that runs BOOT_COMMAND. It ends after `lifetime`."""
        stage("boot")
        modules = [(name, programs.source(name)) for name in _MODULES]
        seconds = min(math.ceil(lifetime), 2**31 - 1)
        async with background() as tasks:
            guest = cls(carrier, limits, tasks)
            guest._pipe.post(marshal.dumps((modules, seconds), _MARSHAL_VERSION))
            tasks.start_soon(guest._follow_pipe)
            with closing(guest.memory):
                with anyio.move_on_after(_BOOT_SECONDS):
                    await guest._ready.wait()
                if not guest._ready.is_set():
                    raise SandboxError(
                        f"The sandbox did not answer within {_BOOT_SECONDS} s of starting. "
                        "`orchestrator doctor` checks the engine and the image."
                    )
                guest._require_pipe()
                yield guest

    @property
    def alive(self) -> bool:
        return not self._pipe.ended.is_set()

    @property
    def breached(self) -> bool:
        return self._pipe.breach is not None

    async def wait_ended(self) -> PipeEnded:
        await self._pipe.ended.wait()
        return PipeEnded(self._pipe.breach)

    async def spawn(
        self,
        argv: Sequence[str],
        *,
        env: Mapping[str, str] | None = None,
        cwd: str | None = None,
        window: Window | None = None,
    ) -> Process:
        """With a `window`, it gets a terminal of that size, and `stdio` is its other end."""
        size = frames.encode_size(*window) if window else b""
        return self._spawn(argv, {**self.environment, **(env or {})}, cwd, size)

    def _spawn(
        self, argv: Sequence[str], variables: Mapping[str, str], cwd: str | None, size: bytes = b""
    ) -> Process:
        self._require_pipe()
        number = self._next_stream
        self._next_stream = frames.stderr_of(number) + 2
        self._processes[number] = Process(self._pipe, number)
        texts = {name: str(value) for name, value in variables.items()}
        request = ([*map(str, argv)], texts, cwd or self.cwd, size)
        self._pipe.post(
            frames.encode(frames.SPAWN, number, marshal.dumps(request, _MARSHAL_VERSION))
        )
        return self._processes[number]

    async def spawn_program(self, name: str, *arguments: str) -> Process:
        """Run one of the single-file programs in `orchestrator.guest`."""
        return await self.spawn([self.python, *programs.arguments(name), *arguments])

    async def spawn_script(self, script: str, *arguments: str) -> Process:
        """Run a shell script of the host's own, with none of the user's variables."""
        return self._spawn(["/bin/sh", "-c", script, "sh", *arguments], OWN_TOOLS, None)

    @asynccontextmanager
    async def connect(
        self, port: int, addresses: Sequence[str] = LOOPBACK
    ) -> AsyncIterator[Stream | None]:
        """A connection to this port inside, or None if nothing listens there."""
        for address in addresses if self.alive else ():
            number, self._next_stream = self._next_stream, self._next_stream + 2
            with closing(self._pipe.open(number)) as stream:
                request = marshal.dumps((address, port), _MARSHAL_VERSION)
                self._pipe.post(frames.encode(frames.CONNECT, number, request))
                greeting = b""
                with suppress(anyio.BrokenResourceError, anyio.EndOfStream):
                    greeting = await stream.receive(1) if self.alive else b""
                if greeting:
                    yield stream
                    return
        yield None

    async def write_file(self, path: str, data: bytes) -> None:
        script = 'mkdir -p -- "$(dirname -- "$1")" && cat > "$1"'
        process = await self.spawn_script(script, path)
        _require_success(await process.communicate(data, limit=2**16), f"write {path}")

    async def read_file(self, path: str, limit: int) -> bytes:
        process = await self.spawn_script('exec cat < "$1"', path)
        try:
            done = await process.communicate(limit=limit)
        except LimitError:
            raise LimitError(
                f"{path} is larger than {limit:,} bytes. Raise limits.output to read it."
            ) from None
        _require_success(done, f"read {path}")
        return done.stdout

    def listen(self, port: int, handler: Handler) -> None:
        """Serve connections to this loopback port. Calling it again replaces the handler."""
        if port not in self._handlers:
            self._pipe.post(frames.encode_number(frames.LISTEN, 0, port))
        self._handlers[port] = handler

    def hang_up(self) -> None:
        """Close the connections that it has, and each that it makes from now on."""
        self._handlers = dict.fromkeys(self._handlers, refuse)
        self.drop_connections()

    def export(self, variables: Mapping[str, str]) -> None:
        """Give these to every process that starts from now on."""
        self.environment |= variables

    def kill_everyone(self) -> None:
        """Every process but the guest. They are gone before the next one is spawned."""
        self._pipe.post(frames.encode_number(frames.SIGNAL, frames.EVERYONE, signal.SIGKILL))

    def drop_connections(self) -> None:
        for connection in self._connections:
            connection.cancel()

    def _require_pipe(self) -> None:
        if not self.alive:
            raise PipeEnded(self._pipe.breach)

    async def _follow_pipe(self) -> None:
        try:
            await self._pipe.run()
        finally:
            self._ready.set()
            for process in self._processes.values():
                process.mark_over(None)
            self.drop_connections()

    def _on_frame(self, kind: int, number: int, payload: bytes) -> None:
        if kind == frames.READY and not self._ready.is_set():
            self._ready.set()
        elif kind == frames.EXIT and number in self._processes:
            code = min(frames.number(payload), frames.NO_ROOM)
            self._processes.pop(number).mark_over(code)
        elif kind == frames.ACCEPT:
            self._accept(number, frames.number(payload))
        else:
            raise FrameError("a frame that was not its to send")

    def _accept(self, number: int, port: int) -> None:
        if number % 2 or number <= self._last_connection or port not in self._handlers:
            raise FrameError("a connection with a wrong number or port")
        if not self._last_connection:
            stage("first connection")
        self._last_connection = number
        stream = self._pipe.open(number)
        if len(self._connections) < self._limits.streams:
            self._connections.add(connection := anyio.CancelScope())
            self._tasks.start_soon(self._serve, self._handlers[port], stream, connection)
            return
        stream.close()
        if not self._warned:
            self._warned = True
            log.warning(
                "The sandbox has %d connections open, so more are refused. "
                "Raise limits.streams if it needs them.",
                self._limits.streams,
            )

    async def _serve(self, handler: Handler, stream: Stream, scope: anyio.CancelScope) -> None:
        try:
            with scope, closing(stream):
                await handler(stream)
        except (anyio.BrokenResourceError, anyio.EndOfStream):
            pass
        except Exception:
            log.exception("A connection from the sandbox failed.")
        finally:
            self._connections.discard(scope)


async def refuse(stream: ByteStream) -> None:
    await stream.aclose()


def _require_success(done: Completed, action: str) -> None:
    if done.exit_code:
        reason = done.stderr.decode(errors="replace").strip().rpartition(": ")[2]
        raise OrchestratorError(f"Cannot {action} in the sandbox: {reason[:200]}.")
