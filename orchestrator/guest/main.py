"""The container's first process: runs commands and relays sockets for the host, over stdio.

It is a convenience and never a guard: the host trusts nothing that it says. It ends when the
pipe does, and the container ends with it. Start-up time is spent on imports, above all under
gVisor, so it uses the C halves of `signal` and `socket`. It must run on Python 3.8.
"""

import _signal  # type: ignore[import-not-found]
import _socket
import marshal
import os
import select

from orchestrator.guest.copier import Copier, read, send
from orchestrator.guest.terminal import open_pair, prepare_for, resize
from orchestrator.wire.frames import (
    ACCEPT,
    CLOSE,
    CONNECT,
    CREDIT,
    DATA,
    END,
    EVERYONE,
    EXIT,
    LISTEN,
    NO_ROOM,
    READY,
    RESIZE,
    SIGNAL,
    SPAWN,
    WINDOW,
    Decoder,
    encode,
    encode_number,
    number,
    stderr_of,
)

CANNOT_RUN, NOT_FOUND = 126, 127  # as a shell reports them

# Git reads this before ~/.gitconfig and a repository's settings, and the image's own are read again
# after it, so any other identity wins. Ownership guards nothing where there is only one user.
GIT_DEFAULTS = b"""\
[user]
\tname = Sandbox
\temail = sandbox@example.invalid
[safe]
\tdirectory = *
[include]
\tpath = /etc/gitconfig
"""


class FirstProcess:
    def __init__(self) -> None:
        self.streams: dict[int, Copier] = {}
        self.listeners: dict[int, _socket.socket] = {}
        self.groups: dict[int, int] = {}  # stream: process id
        self.last_stream = 0

    def run(self) -> None:
        woken, wake = os.pipe()
        os.set_blocking(wake, False)
        _signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        _signal.signal(_signal.SIGCHLD, lambda *_: None)
        decoder = Decoder(max_payload=2**32)
        send(encode(READY, 0))
        while True:
            ready = self.wait([0, woken, *self.listeners])
            if 0 in ready:
                data = read(0, WINDOW)
                if not data:
                    return
                for frame in decoder.feed(data):
                    self.obey(*frame)
            if woken in ready:
                os.read(woken, 4096)
                self.reap()
            for descriptor in ready.intersection(self.listeners):
                self.accept(self.listeners[descriptor])
            for stream in list(self.streams.values()):
                self.move(stream, ready)

    def wait(self, always: "list[int]") -> "set[int]":
        events = dict.fromkeys(always, select.POLLIN)
        timeout = None
        for stream in self.streams.values():
            if stream.connecting:
                events[stream.source] = select.POLLOUT
            elif stream.wants_to_read():
                events[stream.source] = select.POLLIN
                if stream.exited and not stream.ended:
                    timeout = 0
            if stream.unwritten:
                events[stream.sink] = events.get(stream.sink, 0) | select.POLLOUT
        poll = select.poll()
        for descriptor, wanted in events.items():
            poll.register(descriptor, wanted)
        return {descriptor for descriptor, _ in poll.poll(timeout)}

    def move(self, stream: Copier, ready: "set[int]") -> None:
        if stream.connecting:
            if stream.source in ready or stream.host_ended:
                self.finish_connecting(stream)
            return
        if stream.unwritten and stream.sink in ready:
            stream.write()
        draining = stream.exited and not stream.ended
        if stream.wants_to_read() and (stream.source in ready or draining):
            stream.read()
        if stream.source < 0 and stream.sink < 0 and (stream.host_ended or stream.socket):
            del self.streams[stream.id]
            if stream.socket:
                stream.socket.close()

    def obey(self, kind: int, stream_id: int, payload: bytes) -> None:
        stream = self.streams.get(stream_id)
        if kind == SPAWN:
            self.spawn(stream_id, *marshal.loads(payload))
        elif kind == CONNECT:
            self.connect(stream_id, *marshal.loads(payload))
        elif kind == LISTEN:
            self.listen(number(payload))
        elif kind == SIGNAL and stream_id == EVERYONE:
            self.signal_everyone(number(payload))
        elif kind == SIGNAL and stream_id in self.groups:
            signal_group(self.groups[stream_id], number(payload))
        elif stream and kind == RESIZE and stream.source >= 0:
            resize(stream.source, payload)
            for group in other_groups(session=self.groups.get(stream_id, -1)):
                signal_group(group, _signal.SIGWINCH)  # gVisor tells nobody
        elif stream and kind == CREDIT:
            stream.credit += number(payload)
        elif stream and kind in (DATA, END, CLOSE):
            if stream.terminal and stream.source >= 0:
                prepare_for(stream.source, payload)
            stream.unwritten += payload
            stream.host_ended |= kind != DATA
            stream.ended |= kind == CLOSE
            stream.write()

    def spawn(
        self, stream: int, argv: "list[str]", variables: "dict[str, str]", cwd: str, size: bytes
    ) -> None:
        """With a `size`, all three of its descriptors are a new terminal."""
        environment = {**os.environ, **variables}
        from_stderr, stderr = os.pipe()
        actions: list[tuple[object, ...]]
        if size:
            from_stdout, stdin = open_pair(size)
            to_stdin, stdout = os.dup(from_stdout), os.dup(stdin)
            # The first terminal that a session's leader opens becomes its controlling one.
            actions = [(os.POSIX_SPAWN_OPEN, 0, os.ttyname(stdin), os.O_RDWR, 0)]
            actions += [(os.POSIX_SPAWN_DUP2, 0, target) for target in (1, 2)]
        else:
            (stdin, to_stdin), (from_stdout, stdout) = os.pipe(), os.pipe()
            actions = [(os.POSIX_SPAWN_DUP2, d, n) for n, d in enumerate((stdin, stdout, stderr))]
        self.streams[stream] = Copier(stream, from_stdout, to_stdin)
        self.streams[stream].terminal = bool(size)
        self.streams[stderr_of(stream)] = Copier(stderr_of(stream), from_stderr)
        try:
            os.chdir(cwd)
            os.putenv("PATH", environment.get("PATH", os.defpath))
            self.groups[stream] = os.posix_spawnp(
                argv[0],
                argv,
                environment,
                file_actions=actions,
                setsid=True,
                setsigdef=(_signal.SIGPIPE, _signal.SIGXFSZ),  # Python ignores these two
            )
        except (OSError, ValueError) as error:
            os.write(stderr, os.fsencode(f"cannot run {argv[0]}: {error}"[:1000] + "\n"))
            code = NOT_FOUND if isinstance(error, FileNotFoundError) else CANNOT_RUN
            send(encode_number(EXIT, stream, NO_ROOM if type(error) is BlockingIOError else code))
        else:
            offer_to_oom_killer(self.groups[stream])
        for descriptor in (stdin, stdout, stderr):
            os.close(descriptor)

    def reap(self) -> None:
        """Collect every dead child, orphans too, as the first process must."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return
            if not pid:
                return
            code = 128 + os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
            for stream in [stream for stream, group in self.groups.items() if group == pid]:
                del self.groups[stream]
                send(encode_number(EXIT, stream, code))
                for output in self.streams.keys() & {stream, stderr_of(stream)}:
                    self.streams[output].exited = True

    def signal_everyone(self, signal: int) -> None:
        """Returns once they are gone and their slots are free, or after two seconds."""
        for _ in range(100 if os.getpid() == 1 else 0):  # else /proc holds strangers
            groups = other_groups()
            if not groups:
                return
            for group in groups:
                signal_group(group, signal)
            select.select([], [], [], 0.02)
            self.reap()

    def connect(self, stream: int, address: str, port: int) -> None:
        try:
            socket = _socket.socket(_socket.AF_INET6 if ":" in address else _socket.AF_INET)
        except OSError:
            send(encode(CLOSE, stream))
            return
        socket.setsockopt(_socket.IPPROTO_TCP, _socket.TCP_NODELAY, 1)
        self.streams[stream] = Copier(stream, socket.fileno(), socket.fileno(), socket)
        self.streams[stream].connecting = True
        socket.connect_ex((address, port))

    def finish_connecting(self, stream: Copier) -> None:
        assert stream.socket
        stream.connecting = False
        try:  # TCP lets a socket connect to itself
            is_open = stream.socket.getpeername() != stream.socket.getsockname()
        except OSError:
            is_open = False
        if stream.host_ended or not is_open:
            send(encode(CLOSE, stream.id))
            del self.streams[stream.id]
            stream.socket.close()
        else:
            stream.credit -= 1
            send(encode(DATA, stream.id, b"+"))

    def listen(self, port: int) -> None:
        """Some clients take localhost for ::1 alone, where there is one."""
        for family, address in (_socket.AF_INET, "127.0.0.1"), (_socket.AF_INET6, "::1"):
            try:
                listener = _socket.socket(family)
                listener.bind((address, port))
            except OSError:
                if family == _socket.AF_INET:
                    raise
                return
            listener.listen(512)
            listener.setblocking(False)
            self.listeners[listener.fileno()] = listener

    def accept(self, listener: _socket.socket) -> None:
        try:
            descriptor, _ = listener._accept()  # type: ignore[attr-defined]
        except OSError:
            return
        socket = _socket.socket(listener.family, _socket.SOCK_STREAM, 0, descriptor)
        socket.setsockopt(_socket.IPPROTO_TCP, _socket.TCP_NODELAY, 1)
        self.last_stream += 2
        self.streams[self.last_stream] = Copier(self.last_stream, descriptor, descriptor, socket)
        send(encode_number(ACCEPT, self.last_stream, listener.getsockname()[1]))


def signal_group(group: int, signal: int) -> None:
    try:  # noqa: SIM105
        os.killpg(group, signal)
    except ProcessLookupError:
        pass


def other_groups(session: "int | None" = None) -> "set[int]":
    """Spares a process with no parent inside: on Kubernetes, one such holds the pipe."""
    groups = set()
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        try:
            with open(f"/proc/{pid}/stat", "rb") as stat:
                parent, group, leader = map(int, stat.read().rpartition(b")")[2].split()[1:4])
        except (OSError, ValueError):
            continue  # it has just ended
        if parent and group > 1 and session in (None, leader):
            groups.add(group)
    return groups


def offer_to_oom_killer(pid: int) -> None:
    """When memory runs out the command should die, not the guest, so that work can be saved."""
    try:
        with open(f"/proc/{pid}/oom_score_adj", "wb") as score:
            score.write(b"1000")
    except OSError:
        pass  # it has ended already


def furnish(home: str) -> None:
    """The home folder is a new, empty mount, so no image can do this."""
    try:
        os.makedirs(f"{home}/.config/git")
        # Without the second file, `git config --global` would edit the first.
        for name, content in [(".config/git/config", GIT_DEFAULTS), (".gitconfig", b"")]:
            with open(f"{home}/{name}", "xb") as file:
                file.write(content)
    except OSError:
        pass  # the container is not as we asked, and doctor needs the guest to find out how


def main(lifetime: int) -> None:
    # A first process gets only the signals that it handles, and Python handles this one.
    _signal.signal(_signal.SIGINT, _signal.SIG_DFL)
    # Covers a host that is frozen or cut off, and so neither uses the pipe nor closes it.
    _signal.signal(_signal.SIGALRM, lambda *_: os._exit(1))
    _signal.alarm(lifetime)
    furnish(os.environ["HOME"])
    FirstProcess().run()
    os._exit(0)
