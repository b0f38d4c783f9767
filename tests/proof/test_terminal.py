"""Nothing that comes from a sandbox can act on the user's terminal, here a real one."""

import base64
import contextlib
import os
import pty
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from orchestrator.testing import Reply, ToolUse
from tests.support.agents import bash

# Set the clipboard and the title, clear the screen, hide text (in 7 and 8 bits), rub out,
# overwrite the line, and reverse the text that follows.
ATTACK = "<<\x1b]52;c;aGk=\x07\x1b]0;title\x07\x1b[2J\x1b[8m\x9b8m\x08\rover\u202e>>"
# The command's own colours and status line, and the terminal's line ends.
OWN = re.compile(r"\x1b\[(?:[012]|3\d)?m|\x1b\[\?25[hl]|\r?\x1b\[(?:2K|1A)|\r+\n")
ACTIVE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202e]")
ORCHESTRATOR = [sys.executable, "-m", "orchestrator"]


def on_terminal(*command):
    """All that the command sent to its terminal, less what it is known to send on purpose."""
    ours, theirs = pty.openpty()
    environment, shown = {**os.environ, "TERM": "xterm-256color", "COLUMNS": "500"}, b""
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=environment):
        os.close(theirs)
        with contextlib.suppress(OSError):  # which is how Linux reports the end
            while data := os.read(ours, 2**16):
                shown += data
    os.close(ours)
    return OWN.sub("", shown.decode(errors="replace"))


def assert_harmless(*arguments):
    shown = on_terminal(*ORCHESTRATOR, *arguments)
    assert not ACTIVE.search(shown), (arguments, shown)
    assert "]52;c;aGk=" in shown, (arguments, shown)  # it was there, and can be read


def test_the_attack_is_seen_when_nothing_stops_it():
    assert ACTIVE.findall(on_terminal("printf", "%s", ATTACK)) == ACTIVE.findall(ATTACK)


@pytest.mark.engine
def test_a_run_and_all_that_shows_it_afterwards(script, tmp_path):
    text = shlex.quote(ATTACK)
    files = f"echo {text} > {text}; mkdir -p .git/hooks; echo {text} > .git/hooks/{text}"
    files = f"echo {base64.b64encode(files.encode()).decode()} | base64 -d | sh"
    script(
        Reply(
            [ATTACK, ToolUse("Write", {"file_path": f"/workspace/a{ATTACK}", "content": ATTACK})]
        ),
        bash(files),
        ToolUse(f"Unknown{ATTACK}", {"input": ATTACK}),
        ATTACK,
    )
    (tmp_path / "file").write_text("text")
    commands = ["--setup", f"echo {text}", "--check", f"echo {text}; false"]
    assert_harmless("run", f"Say {ATTACK}", "--workspace", tmp_path, *commands)
    afterwards = [
        ["runs"],
        ["show", "last"],
        ["logs", "last"],
        ["diff", "last", "--include-held"],
        ["audit", "show", "last"],
        ["audit", "show", "last", "--json"],
        ["apply", "last"],
    ]
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda arguments: assert_harmless(*arguments), afterwards))
    assert (tmp_path / ATTACK).read_bytes() == f"{ATTACK}\n".encode()


@pytest.mark.engine
def test_the_output_of_exec():
    assert_harmless("exec", "--", "sh", "-c", 'echo "$0"; echo "$0" >&2', ATTACK)


@pytest.mark.engine
@pytest.mark.parametrize(("command", "columns"), [("run Go", 100), ("run Go", 20), ("batch t", 40)])
def test_the_live_line_leaves_nothing_behind_in_tmux(script, tmp_path, command, columns):
    calls = [Reply([bash(f"echo {n}")], delay=0.3) for n in range(2)]
    script(*calls, "Done")
    (tmp_path / "t").write_text('{"id": "a", "prompt": "Go"}')
    tmux = ["tmux", "-u", "-f", os.devnull, "-S", tmp_path / "socket"]
    line = f"{shlex.join(ORCHESTRATOR)} {command}; tmux wait-for -S ended; sleep 60"
    subprocess.run([*tmux, "new", "-d", "-x", str(columns), "-y", "50", line], cwd=tmp_path)
    try:
        subprocess.run([*tmux, "wait-for", "ended"], check=True)
        screen = subprocess.check_output([*tmux, "capture-pane", "-pJ"], text=True)
    finally:
        subprocess.run([*tmux, "kill-server"])
    lines = [line.rstrip() for line in screen.splitlines()]
    assert not re.search("[\u2800-\u28ff]", screen), screen  # the spinner is braille
    if command == "run Go":
        assert lines[1:4] == ["  Bash echo 0", "  Bash echo 1", "Done"], screen
    else:
        assert re.fullmatch(r"a +done +\$\S+ +\w{16}  Done", lines[0]), screen
