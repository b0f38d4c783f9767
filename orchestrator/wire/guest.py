"""The host's handle on the guest: starts processes inside and takes connections from there.

The guest's source is the first thing sent down the pipe, so it always matches the host's and an
image needs none of our code.
"""

import asyncio
import functools
import logging
import marshal
import math
import signal
from collections.abc import Awaitable, Callable, Mapping, Sequence
from importlib.resources import files
from typing import Self

import anyio
from anyio.abc import ByteStream

from orchestrator.config.limits import Limits
from orchestrator.errors import LimitError, OrchestratorError, SandboxError
from orchestrator.layout import HOME, HOSTNAME, PYTHON, USER, WORKSPACE
from orchestrator.wire import frames
from orchestrator.wire.frames import FrameError
from orchestrator.wire.memory import MemoryShare
from orchestrator.wire.pipe import Pipe, Stream
from orchestrator.wire.process import Completed, PipeEnded, Process

log = logging.getLogger(__name__)

Handler = Callable[[ByteStream], Awaitable[None]]

# Isolated and without `site`: nothing in the workspace or the home folder is imported.
_PYTHON_FLAGS = ["-I", "-S", "-X", "utf8", "-c"]
_LOADER = """\
import marshal, sys
modules, lifetime = marshal.load(sys.stdin.buffer)
for name, source in modules:
    module = sys.modules[name] = type(sys)(name)
    exec(compile(source, name, "exec"), vars(module))
module.main(lifetime)
"""
BOOT_COMMAND = [PYTHON, *_PYTHON_FLAGS, _LOADER]

_BOOT_SECONDS = 60  # it takes well under one, unless very many start at once
_MARSHAL_VERSION = 4  # every Python since 3.4 reads it; only the guest ever unmarshals


@functools.cache
def _source(module: str) -> str:
    package, _, name = module.rpartition(".")
    return files(package).joinpath(f"{name}.py").read_text(encoding="utf-8")


class Guest:
    def __init__(self, carrier: ByteStream, limits: Limits) -> None:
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
        self._ready = asyncio.Event()
        self._processes: dict[int, Process] = {}
        self._handlers: dict[int, Handler] = {}
        self._connections: set[asyncio.Task[None]] = set()
        self._next_process = 1
        self._last_connection = 0
        self._warned = False
        self._pipe = Pipe(carrier, self._on_frame, self.memory)
        self._watcher = asyncio.create_task(self._wake_all_at_end())

    @classmethod
    async def boot(cls, carrier: ByteStream, limits: Limits, *, lifetime: float) -> Self:
        """Start the guest in a container that runs BOOT_COMMAND. It ends after `lifetime`."""
        guest = cls(carrier, limits)
        modules = [(m, _source(m)) for m in ("orchestrator.wire.frames", "orchestrator.guest.main")]
        seconds = min(math.ceil(lifetime), 2**31 - 1)
        guest._pipe.post(marshal.dumps((modules, seconds), _MARSHAL_VERSION))
        try:
            with anyio.move_on_after(_BOOT_SECONDS):
                await guest._ready.wait()
                guest._require_pipe()
                return guest
            raise SandboxError(
                f"The sandbox did not answer within {_BOOT_SECONDS} s of starting. "
                "`orchestrator doctor` checks the engine and the image."
            )
        except BaseException:
            await guest.aclose()
            raise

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
        self, argv: Sequence[str], *, env: Mapping[str, str] | None = None, cwd: str | None = None
    ) -> Process:
        self._require_pipe()
        number = self._next_process
        self._next_process = frames.stderr_of(number) + 2
        self._processes[number] = Process(self._pipe, number)
        variables = {**self.environment, **(env or {})}
        request = ([*map(str, argv)], {k: str(v) for k, v in variables.items()}, cwd or self.cwd)
        self._pipe.post(
            frames.encode(frames.SPAWN, number, marshal.dumps(request, _MARSHAL_VERSION))
        )
        return self._processes[number]

    async def spawn_program(self, name: str, *arguments: str) -> Process:
        """Run one of the single-file programs in `orchestrator.guest`."""
        source = _source(f"orchestrator.guest.{name}")
        return await self.spawn([self.python, *_PYTHON_FLAGS, source, *arguments])

    async def write_file(self, path: str, data: bytes) -> None:
        script = 'mkdir -p -- "$(dirname -- "$1")" && cat > "$1"'
        process = await self.spawn(["/bin/sh", "-c", script, "sh", path])
        _require_success(await process.communicate(data, limit=2**16), f"write {path}")

    async def read_file(self, path: str, limit: int) -> bytes:
        process = await self.spawn(["/bin/sh", "-c", 'exec cat < "$1"', "sh", path])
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

    def kill_everyone(self) -> None:
        """Every process but the guest. They are gone before the next one is spawned."""
        self._pipe.post(frames.encode_number(frames.SIGNAL, frames.EVERYONE, signal.SIGKILL))

    def drop_connections(self) -> None:
        for connection in self._connections:
            if not connection.cancelling():  # a second time would cut its clean-up short
                connection.cancel()

    async def aclose(self) -> None:
        await self._pipe.aclose()
        await asyncio.wait([self._watcher, *self._connections])

    def _require_pipe(self) -> None:
        if not self.alive:
            raise PipeEnded(self._pipe.breach)

    async def _wake_all_at_end(self) -> None:
        await self._pipe.ended.wait()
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
        self._last_connection = number
        stream = self._pipe.open(number)
        if len(self._connections) < self._limits.streams:
            connection = asyncio.create_task(_serve(self._handlers[port], stream))
            self._connections.add(connection)
            connection.add_done_callback(self._connections.discard)
            return
        stream.close()
        if not self._warned:
            self._warned = True
            log.warning(
                "The sandbox has %d connections open, so more are refused. "
                "Raise limits.streams if it needs them.",
                self._limits.streams,
            )


async def _serve(handler: Handler, stream: Stream) -> None:
    try:
        await handler(stream)
    except (anyio.BrokenResourceError, anyio.EndOfStream):
        pass
    except Exception:
        log.exception("A connection from the sandbox failed.")
    finally:
        stream.close()


def _require_success(done: Completed, action: str) -> None:
    if done.exit_code:
        reason = done.stderr.decode(errors="replace").strip().rpartition(": ")[2]
        raise OrchestratorError(f"Cannot {action} in the sandbox: {reason[:200]}.")
