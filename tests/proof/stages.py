"""The stages of a start, and a way to interrupt each one just as it is under way.

`python -m tests.proof.stages STAGE SIGNAL ARGS...` is the real command, which signals itself.
"""

import asyncio
import logging
import os
import signal
import sys
from contextlib import contextmanager

STAGES = [
    "find image",
    "create",
    "attach",
    "start",
    "boot",
    "trust the proxy",
    "copy in",
    "start agent",
    "first connection",
]


@contextmanager
def interrupting_at(stage, interrupt):
    """`interrupt` is called on the runs' loop."""
    pending = [interrupt]

    def notice(record):
        if pending and record.stage == stage:
            # After the stage has had its first turn, so that its request has gone out.
            asyncio.get_running_loop().call_later(0.001, pending.pop())
        return False

    log = logging.getLogger("orchestrator.tasks")
    log.setLevel(logging.DEBUG)
    log.addFilter(notice)
    try:
        yield
    finally:
        log.removeFilter(notice)
        log.setLevel(logging.NOTSET)


if __name__ == "__main__":
    from orchestrator.cli import main

    def signal_self():
        print("signalled", flush=True)
        os.kill(os.getpid(), signal.Signals[sys.argv[2]])

    with interrupting_at(sys.argv[1], signal_self):
        main(sys.argv[3:])
