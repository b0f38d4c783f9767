"""Keeps the cycle collector away from imports, which make many objects and next to no garbage."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def uncollected() -> Iterator[None]:
    """No collection runs in this block. No later one, as at exit, looks at what it leaves."""
    was_enabled, modules = gc.isenabled(), len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) > modules:  # so a program that runs many commands keeps no garbage
            gc.freeze()
        if was_enabled:
            gc.enable()
