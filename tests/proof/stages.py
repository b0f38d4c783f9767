"""The stages of a start, and a way to interrupt each one just as it is under way.

`python -m tests.proof.stages STAGE SIGNAL ARGS...` is the real command, which signals itself.
"""

import asyncio
import logging
import os
import pkgutil
import signal
import sys

STAGES = {
    "find image": None,  # the back end logs these four as they begin
    "create": None,
    "attach": None,
    "start": None,
    "boot": "orchestrator.wire.guest.Guest.boot",
    "trust the proxy": "orchestrator.proxy.setup.prepare",
    "copy in": "orchestrator.run.cell.Cell.load",
    "start agent": "orchestrator.run.live.LiveRun.open_session",
    "first request": "orchestrator.gateway.server.Gateway.serve",
}


def interrupt_at(stage, interrupt, patch=setattr):
    pending = [interrupt]
    here = asyncio._get_running_loop()  # a run's stages are on another loop than its program

    def reached():
        if pending:
            # After the stage has had its first turn, so that its request has gone out.
            loop = asyncio.get_running_loop()
            loop.call_later(0.001, (here or loop).call_soon_threadsafe, pending.pop())

    if STAGES[stage] is None:
        log = logging.getLogger("orchestrator.backends.base")
        log.setLevel(logging.DEBUG)
        patch(log, "filters", [lambda r: getattr(r, "stage", None) != stage or reached()])
        return
    owner, _, name = STAGES[stage].rpartition(".")
    owner = pkgutil.resolve_name(owner)
    original = getattr(owner, name)

    async def interrupted(*arguments, **options):
        reached()
        return await original(*arguments, **options)

    patch(owner, name, interrupted)


if __name__ == "__main__":
    from orchestrator.cli import main

    def signal_self():
        print("signalled", flush=True)
        os.kill(os.getpid(), signal.Signals[sys.argv[2]])

    interrupt_at(sys.argv[1], signal_self)
    main(sys.argv[3:])
