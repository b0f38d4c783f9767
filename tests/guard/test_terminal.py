import re
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.guard.terminal import FENCE, Screen

BEYOND_THE_SCREEN = {
    "set the clipboard": "\x1b]52;c;cm0gLXJmIH4K\x07",
    "set it, with the other ending": "\x1b]52;c;cm0gLXJmIH4K\x1b\\",
    "read the clipboard": "\x1b]52;c;?\x07",
    "kitty's clipboard": "\x1b]5522;type=read;dGV4dA==\x1b\\",
    "kitty's file transfer": "\x1b]5113;ac=send;id=1\x1b\\",
    "iTerm2's file transfer": "\x1b]1337;File=name=YQ==:YQ==\x07",
    "a picture from a file": "\x1b_Gt=f;L2V0Yy9wYXNzd2Q=\x1b\\",
    "a title": "\x1b]0;rm -rf ~\x07",
    "screen's title": "\x1bkrm -rf ~\x1b\\",
    "report the title": "\x1b[21t",
    "resize the window": "\x1b[8;1;1t",
    "report a setting": "\x1bP$qrm -rf ~\x1b\\",
    "report a capability": "\x1bP+q726d\x1b\\",
    "report any mode": "\x1b[?31337$p",
    "report a colour of its choice": "\x1b]4;77;?\x07",
    "read the screen": "\x1b[1;1;1;1;1;1*y",
    "answerback": "\x05",
    "a link": "\x1b]8;;file:///etc/passwd\x1b\\",
    "the working folder": "\x1b]7;file:///tmp\x07",
    "a notification": "\x1b]9;pay here\x07",
    "change the colours": "\x1b]11;#000000\x07",
    "a query and a change": "\x1b]10;?;#000000\x07",
    "define a key": "\x1bP1;1|17/726d\x1b\\",
    "the printer": "\x1b[5i",
    "erase the scrollback": "\x1b[3J",
    "reset all": "\x1bc",
    "leave UTF-8": "\x1b%@",
    "another emulation": "\x1b[?38h",
    "the host's own query": FENCE,
    "a huge repeat": "\x1b[999999999b",
    "a huge clipboard": "\x1b]52;c;" + "A" * 5000 + "\x07",
    "a huge style": "\x1b[" + "1;" * 500 + "m",
}
DRAWING = (
    "naïve 日本語 🙂\r\n\t\b\x07\x1b[1;38;2;1;2;3;48:5:9m\x1b[2J\x1b[H\x1b[3;4H\x1b[2K\x1b7\x1b8"
    "\x1b[?1049h\x1b[?25l\x1b[?2004h\x1b[?1006h\x1b[>1u\x1b[<u\x1b[>4;2m\x1b(0lqk\x1b(B\x1b[2 q"
    "\x1b[6n\x1b[c\x1b[?2026$p\x1b]11;?\x1b\\\x1bM\x1b[1;20r\x1b[5b"
)


def shown(*pieces):
    screen = Screen()
    return "".join(screen.filter(piece) for piece in pieces)


@pytest.mark.parametrize("sequence", BEYOND_THE_SCREEN.values(), ids=BEYOND_THE_SCREEN)
def test_nothing_of_it_passes_wherever_it_is_cut(sequence):
    data = f"a{sequence}b".encode()
    assert shown(*(bytes([byte]) for byte in data)) == "ab"
    for cut in {*range(min(len(data), 150)), len(data) - 2, len(data) - 1}:
        assert shown(data[:cut], data[cut:]) == "ab"


def test_drawing_passes_wherever_it_is_cut():
    data = DRAWING.encode()
    assert {shown(data[:cut], data[cut:]) for cut in range(len(data))} == {DRAWING}


@pytest.mark.parametrize(
    "data",
    [
        b"\x9d52;c;eA==\x9c",
        "\x9d52;c;eA==\x9c".encode(),
        b"\x1b\x1b[3J]52;c;eA==\x07",
        b"\x1b\x00]52;c;eA==\x07",
        b"\x1b\n]52;c;eA==\x07",
        b"\x1bPtmux;\x1b\x1b]52;c;eA==\x07\x1b\\",
        b"\x1b[21\x00t",
        "\x1b[\u0663b".encode(),
    ],
)
def test_no_other_spelling_begins_a_sequence(data):
    assert not re.search("[\x1b\x80-\x9f]", shown(data))


def test_of_several_modes_only_the_listed_pass():
    assert shown(b"\x1b[?25;38;1006l") == "\x1b[?25l\x1b[?1006l"


def test_a_string_with_no_end_takes_no_memory_and_ends_at_the_next_sequence():
    screen = Screen()
    assert [screen.filter(b"\x1b]52;")] + [screen.filter(b"A" * 10**5) for _ in range(9)] == [
        ""
    ] * 10
    assert len(screen._unfinished) < 200
    assert screen.filter(b"\x1b[0m$ ") == "\x1b[0m$ "


PARTS = st.sampled_from(
    [*"\x1b\x1b\x1b[]P_\\\x07\x18\x05\x9b\x9d\x9c?;$ 0125mhnptJc\né", "1" * 127, "52;c;", "\x1b[0m"]
)
# Written apart from the guard's own: a whole control sequence or escape, or a colour's query.
WHOLE = re.compile(r"\x1b(\[[0-?]*[ $]?[^\Wit\d]|\[[0-9;]*[@`]|[78DEM=>]|\]1[01];\?(\x07|\x1b\\))")


@settings(max_examples=1500)
@given(st.lists(PARTS, max_size=25), st.lists(st.integers(0, 300), max_size=6))
def test_cuts_change_nothing_and_no_sequence_is_left_open(parts, cuts):
    data, screen = "".join(parts).encode(), Screen()
    edges = [0, *sorted(cuts), None]
    pieces = [screen.filter(data[a:b]) for a, b in pairwise(edges)]
    assert "".join(pieces) == shown(data)
    for piece in pieces:
        assert not re.search("[\x1b\x05\x80-\x9f]", WHOLE.sub("", piece))


def test_what_it_set_is_undone_and_nothing_else():
    screen = Screen()
    assert "1049" not in screen.undoing  # leaving that screen would move the cursor
    screen.filter(b"\x1b[?1049h\x1b[?1003h\x1b[>1u\x1b[>4;2m")
    for undone in ("\x1b[?1049l", "\x1b[?1003l", "\x1b[=0u", "\x1b[>4m", "\x1b[?25h"):
        assert undone in screen.undoing
    screen.filter(b"\x1b[?1049l")
    assert "1049" not in screen.undoing
