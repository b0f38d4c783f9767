"""The host's questions, with the keys cut into reads in chosen ways."""

import re
from contextlib import asynccontextmanager

import anyio
import pytest

from orchestrator.cli.questions import Questions

MOUSE = "\x1b[<35;10;10M"


class Keyboard:
    """A terminal that a sandbox has. In `reads`, # stands for the question's number."""

    lent = True

    def __init__(self, reads):
        self.asking, self.reads, self.shown = anyio.Lock(), list(reads), ""

    @asynccontextmanager
    async def taken_back(self):
        yield

    def window(self):
        return 30, 100

    async def show(self, text):
        self.shown += text

    async def keys(self):
        if not self.reads:
            raise EOFError
        return self.reads.pop(0).replace("#", re.search(r" [my](\d\d) ", self.shown)[1]).encode()


@pytest.mark.parametrize(
    ("typed", "allowed"),
    [
        ("y#\r", True),
        ("\ry#\r", True),
        ("y\rY#\r", True),
        ("yy\x7f#\n", True),
        (f"y{MOUSE}#\x1b]11;rgb:0/0/0\x1b\\\x1bOA\r", True),
        ("y1\r\ryes\ry#\r", True),
        ("y1\ry2\ry#\r", False),
        ("y\r#\r", False),
        ("n\ry#\r", False),
        ("y#\x03\r", False),
        ("\x1b]y#\r\x07", False),
    ],
)
async def test_an_answer_means_the_same_however_its_keys_are_cut_into_reads(typed, allowed):
    cuts = [[typed[:at], typed[at:]] for at in range(len(typed))]
    for reads in [*cuts, typed]:
        assert await Questions(Keyboard(reads)).may_call("Write", {}) is allowed, reads


async def test_a_moving_mouse_does_not_push_out_what_was_typed():
    assert await Questions(Keyboard(["y", *[MOUSE * 100] * 10, "#\r"])).may_call("Write", {})


@pytest.mark.parametrize(("reads", "allowed"), [(["m#\ry#\r"], False), (["m#\r", "y#\r"], True)])
async def test_keys_that_came_with_one_pages_answer_do_not_answer_the_next(reads, allowed):
    keyboard = Keyboard(reads)
    assert await Questions(keyboard).may_call("Write", {"content": " " * 3000}) is allowed
    assert "page 2 of 2" in keyboard.shown
