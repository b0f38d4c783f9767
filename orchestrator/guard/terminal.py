"""What a sandbox may send to the user's terminal: text, and the sequences listed here.

A sequence passes whole or not at all, so the terminal is never left inside one, and however the
bytes were cut up the same things pass. Nothing listed reaches past the screen: there is no
clipboard, file, link, title, palette, scrollback, printer or window among them. A terminal answers
a query by typing, so each one listed has an answer of a fixed form, with no line end.
"""

import codecs
import re

_LONGEST = 128  # a colour each for the text, its ground and its underline takes about 60

_TOKEN = re.compile(
    r"""
      \x1b \[ [0-?]* [ -/]* (?: [@-~] | (?P<open_control>\Z) )
    | \x1b [\]PX^_k] [^\x07\x18\x1a\x1b\x9c]* (?: [\x07\x9c] | \x1b\\ | (?P<open_string>\x1b?\Z) )?
    | \x1b [ -/]* (?: [0-~] | (?P<open_escape>\Z) )?
    | [\x00-\x06\x10-\x1f\x7f-\x9f]    # ENQ is answered with text, and C1 would begin a sequence
    """,
    re.VERBOSE,
)
_DRAWING = re.compile(
    r"""\x1b (?:
      \[ [0-9;:]* m                                      # colour and style
    | \[ \d{0,4} (?: ;\d{0,4} )? [@A-GHIKLMPSTXZ`abdefr] # move, insert, delete, repeat, scroll
    | \[ [012]? J                                        # erase, but not the scrollback
    | \[ [su] | [78] | [DEM]                             # save and restore the cursor; index
    | \[ 4 [hl] | \[ [0-6]? \ q | [=>]                   # insert mode, cursor's shape, keypad
    | [()] [B0]                                          # ASCII, or lines and corners
    )""",
    re.VERBOSE,
)
# How keys are reported, in kitty's way or in xterm's, and what undoes each.
_KEYS = re.compile(r"\x1b\[(?:[<>]\d{0,2}u|=\d{0,2}(?:;[123])?u|>4(?:;[012])?m)")
_USUAL_KEYS = {"u": "\x1b[<99u\x1b[=0u", "m": "\x1b[>4m"}

_SCREENS = ("47", "1047", "1049")
_ON_AT_FIRST = ("7", "25")  # wrapping, and the cursor
# Arrow keys, blinking, the mouse, focus, marked pastes, whole frames, and news of the theme.
_OFF_AT_FIRST = ("1", "12", "1000", "1002", "1003", "1004", "1006", "2004", "2026", "2031")
_MODES = (*_SCREENS, *_ON_AT_FIRST, *_OFF_AT_FIRST)
_SET_MODES = re.compile(r"\x1b\[\?([0-9;]+)([hl])")
# The cursor's place, the terminal's kind and version, its keys, one of our modes, its colours.
_QUERY = re.compile(
    rf"\x1b(?:\[(?:\??6n|>?0?c|>0?q|\?u|\?(?:{'|'.join(_MODES)})\$p)|\]1[01];\?(?:\x07|\x1b\\))"
)

FENCE, FENCE_ANSWER = "\x1b[5n", b"\x1b[0n"
"""A query that is not listed. Its answer comes after those to all of the sandbox's."""
PLAIN = "\x0f\x1b(B\x1b[0m\x1b[4l\x1b[?2026l\x1b[?7h\x1b[?25h\x1b7\x1b[r\x1b8"
"""Undoes all that could hide or disguise the text that follows."""


class Screen:
    """Filters one sandbox's output, and knows what must be undone after it."""

    def __init__(self) -> None:
        self._alternate: str | None = None  # the mode by which it went to that screen
        self.asked = False
        self._keys: set[str] = set()
        self._modes: dict[str, str] = {}
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._unfinished = ""

    def filter(self, data: bytes) -> str:
        text, self._unfinished = self._unfinished + self._decoder.decode(data), ""
        return _TOKEN.sub(self._judge, text)

    @property
    def undoing(self) -> str:
        """Puts the terminal back as a shell expects it."""
        keys = "".join(_USUAL_KEYS[way] for way in sorted(self._keys))  # each screen has its own
        leave = f"{keys}\x1b[?{self._alternate}l" if self._alternate else ""
        modes = "".join(f"\x1b[?{mode}l" for mode in _OFF_AT_FIRST if mode in self._modes)
        return f"{leave}{keys}{modes}\x1b>\x1b[0 q{PLAIN}"

    def interruption(self, title: str) -> tuple[str, str]:
        """What gives the host a clean screen, plain keys and a title, and what gives them back."""
        enter, leave = ("", "\x1b[2J") if self._alternate else ("\x1b[?1049h", "\x1b[?1049l")
        if "u" in self._keys:
            enter, leave = f"{enter}\x1b[>0u", f"\x1b[<u{leave}"
        off = "".join(f"\x1b[?{mode}l" for mode in _ON_AT_FIRST if self._modes.get(mode) == "l")
        titled, untitled = f"\x1b[22;2t\x1b]2;{title}\x07", "\x1b]2;\x07\x1b[23;2t"
        return f"{enter}{PLAIN}\x1b[2J\x1b[H{titled}", f"{untitled}{leave}{off}"

    def _judge(self, found: re.Match[str]) -> str:
        token = found[0]
        if found.lastgroup:  # the rest is yet to come; a long one is dropped whatever its middle
            self._unfinished = token[: _LONGEST + 1] + token[_LONGEST + 1 :][-1:]
        elif len(token) > _LONGEST:
            pass
        elif _DRAWING.fullmatch(token):
            return token
        elif _KEYS.fullmatch(token):
            self._keys.add(token[-1])
            return token
        elif _QUERY.fullmatch(token):
            self.asked = True
            return token
        elif setting := _SET_MODES.fullmatch(token):
            return "".join(self._set(mode, setting[2]) for mode in setting[1].split(";"))
        return ""

    def _set(self, mode: str, state: str) -> str:
        if mode not in _MODES:
            return ""
        self._modes[mode] = state
        if mode in _SCREENS:
            self._alternate = mode if state == "h" else None
        return f"\x1b[?{mode}{state}"
