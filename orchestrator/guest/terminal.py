"""The guest's side of a pseudo-terminal. Most runs have none, so each import waits for its use."""

import os

IUTF8 = 0o40000  # so that a backspace takes a whole character
GVISOR_RELEASE = "4.4.0"  # the Linux that it claims to be
NO_KEY = b"\xff"  # UTF-8 never has it


def open_pair(size: bytes) -> "tuple[int, int]":
    import termios

    ours, theirs = os.openpty()
    modes = termios.tcgetattr(theirs)
    modes[0] |= IUTF8
    termios.tcsetattr(theirs, termios.TCSANOW, modes)
    resize(ours, size)
    return ours, theirs


def resize(terminal: int, size: bytes) -> None:
    import fcntl
    import termios

    fcntl.ioctl(terminal, termios.TIOCSWINSZ, size)


def prepare_for(terminal: int, typed: bytes) -> None:
    """Before 2026, gVisor signals on Ctrl-C and its kin even if a program wants them as keys.

    So while it does, the signals are moved to a key that nobody has.
    """
    import termios

    keys = {termios.VINTR: b"\x03", termios.VSUSP: b"\x1a", termios.VQUIT: b"\x1c"}
    if any(key in typed for key in keys.values()) and os.uname().release == GVISOR_RELEASE:
        modes = termios.tcgetattr(terminal)
        for place, key in keys.items():
            if modes[6][place] in (key, NO_KEY):
                modes[6][place] = key if modes[3] & termios.ISIG else NO_KEY
        termios.tcsetattr(terminal, termios.TCSANOW, modes)
