"""The pod's first process: waits for the pipe, reports on the pod, then becomes the command.

The command thus is process 1 with the exec session as its stdio. The pod ends when it does, and
nothing that it says reaches the node's log.

Arguments: SECONDS_TO_WAIT COMMAND...
"""

import array
import fcntl
import json
import os
import resource
import select
import socket
import struct
import sys
import time

SIOCGIFFLAGS, IFF_UP, IFF_LOOPBACK = 0x8913, 0x1, 0x8
MEMORY = (b"tmpfs", b"devtmpfs", b"mqueue")
CONNECT_SECONDS = 1.5  # long enough for a lost first packet to be sent again
SETTLE_SECONDS = 3  # some enforcers apply a policy a moment after the pod starts


def take_pipe(patience: float) -> None:
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("\0orchestrator-pipe")
        listener.listen()
        if not select.select([listener], [], [], patience)[0]:
            sys.exit("No host connected to this sandbox.")
        with listener.accept()[0] as connection:
            _, ((_, _, descriptors),), _, _ = connection.recvmsg(1, socket.CMSG_LEN(3 * 4))
    for target, descriptor in enumerate(array.array("i", descriptors)):
        os.dup2(descriptor, target)
        os.close(descriptor)


def interfaces() -> "list[str]":
    """Those that are up, but for loopback. Some kernels put idle tunnels in every pod."""
    with open("/proc/net/dev") as table:
        names = [line.split(":")[0].strip() for line in table if ":" in line]
    with socket.socket() as asker:
        answers = [fcntl.ioctl(asker, SIOCGIFFLAGS, struct.pack("40s", n.encode())) for n in names]
    flags = [struct.unpack_from("16xH", answer)[0] for answer in answers]
    return [names[i] for i, flag in enumerate(flags) if flag & (IFF_UP | IFF_LOOPBACK) == IFF_UP]


def services() -> "dict[str, tuple[str, int]]":
    """What every pod with an open network can reach."""
    api = os.environ["KUBERNETES_SERVICE_HOST"], int(os.environ["KUBERNETES_SERVICE_PORT"])
    with open("/etc/resolv.conf") as resolver:
        servers = [line.split()[1] for line in resolver if line.startswith("nameserver")]
    return {"API": api, "DNS": (servers[0], 53)} if servers else {"API": api}


def reachable() -> "list[str]":
    attempts = {}
    for name, address in services().items():
        attempt = socket.socket(socket.AF_INET6 if ":" in address[0] else socket.AF_INET)
        attempt.setblocking(False)
        attempt.connect_ex(address)
        attempts[name] = attempt
    deadline = time.monotonic() + CONNECT_SECONDS
    reached = []
    for name, attempt in attempts.items():
        with attempt:
            select.select([], [attempt], [], max(0, deadline - time.monotonic()))
            try:
                attempt.getpeername()
            except OSError:
                continue
            reached.append(name)
    return reached


def network() -> "dict[str, list[str]]":
    found = interfaces()
    deadline = time.monotonic() + SETTLE_SECONDS
    reached = reachable() if found else []
    while reached and time.monotonic() < deadline:
        time.sleep(0.25)
        reached = reachable()
    return {"interfaces": found, "reached": reached}


def mounts() -> "list[tuple[str, bytes]]":
    with open("/proc/self/mounts", "rb") as table:
        rows = [line.split()[1:3] for line in table]
    # The table spells a space in a path as \040.
    return [(path.decode("unicode_escape"), kind) for path, kind in rows]


def writable() -> "list[str]":
    """Mounts that we can write and that are not memory. The node makes one for an image VOLUME."""
    paths = [path for path, kind in mounts() if kind not in MEMORY]
    return [path for path in paths if os.access(path.encode("latin-1"), os.W_OK)]


def capacity() -> "dict[str, object]":
    """What the node and its runtime really give, whatever the pod's spec says."""
    paths = [path for path, _ in mounts() if os.access(path.encode("latin-1"), os.W_OK)]
    folders = {path: os.statvfs(path.encode("latin-1")) for path in paths}
    with open("/proc/version") as version:
        return {
            "kernel": version.read(),
            "memory": os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
            "sizes": {path: found.f_blocks * found.f_frsize for path, found in folders.items()},
        }


def main(patience: str, *command: str) -> None:
    take_pipe(float(patience))
    # The kubelet names the API service whatever the pod says.
    variables = {k: v for k, v in os.environ.items() if not k.startswith("KUBERNETES_")}
    image = {"variables": variables, "folder": os.getcwd()}
    print(json.dumps({**network(), **capacity(), **image, "writable": writable()}), flush=True)
    # A crash must not hand its memory to the node's core dump handler.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # An image's own variables may be secret, so the host chooses among them.
    os.execve(command[0], command, {name: os.environ[name] for name in ("HOME", "PATH")})


if __name__ == "__main__":
    main(*sys.argv[1:])
