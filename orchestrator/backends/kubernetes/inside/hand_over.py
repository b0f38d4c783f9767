"""What the host execs: gives its stdio to the first process, then keeps the session open."""

import array
import os
import socket
import time


def main() -> None:
    with socket.socket(socket.AF_UNIX) as first:
        while first.connect_ex("\0orchestrator-pipe"):  # it may not be listening yet
            time.sleep(0.01)
        stdio = array.array("i", [0, 1, 2])
        first.sendmsg([b"."], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, stdio)])
    # A shell that reads a silent pipe is smaller than Python, and `pkill -f python` spares it.
    silent, held_open = os.pipe()
    os.dup2(silent, 0)
    os.set_inheritable(held_open, True)
    if os.path.exists("/bin/sh"):
        os.execve("/bin/sh", ["sh", "-c", "read _"], {})
    os.read(0, 1)


if __name__ == "__main__":
    main()
