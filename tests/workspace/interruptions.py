"""Stops the real code just before any one of its calls that change the disk."""

import gc
import itertools
import os
import signal
import traceback
from contextlib import contextmanager

import pytest

from orchestrator.workspace.checkout.git import Git
from orchestrator.workspace.delivery import swap

_CALLS = ["rename", "replace", "link", "symlink", "mkdir", "rmdir", "unlink", "fsync", "fchmod"]


@contextmanager
def watched(before):
    """`before(name, arguments)` is called ahead of each step."""

    def watch(owner, name):
        real = getattr(owner, name)

        def call(*arguments, **options):
            if not (
                name == "mkdir" and os.path.isabs(arguments[0]) and os.path.isdir(arguments[0])
            ):
                before(name, arguments)
            return real(*arguments, **options)

        patch.setattr(owner, name, call)

    with pytest.MonkeyPatch.context() as patch:
        for name in _CALLS:
            watch(os, name)
        watch(swap, "linux_rename")
        watch(Git, "run")
        yield


def nth(number, only=None):
    """True of that step, counting from 0 all steps or `only` those of one name."""
    steps = itertools.count()
    return lambda name, _: only in (None, name) and next(steps) == number


def killed(action, when, sign=signal.SIGKILL):
    """Run `action` in a process that gets the signal. False if it ended before that step."""
    if (child := os.fork()) == 0:
        try:
            gc.disable()  # or it would copy every page of the parent's
            for each in (signal.SIGTERM, signal.SIGHUP):
                signal.signal(each, signal.SIG_DFL)
            with watched(lambda *step: when(*step) and os.kill(os.getpid(), sign)):
                action()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert code in (0, -sign)
    return code != 0
