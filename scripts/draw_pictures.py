"""Draws docs/terminal.svg and docs/report.png from runs on a scripted model: `make pictures`."""

import html
import itertools
import os
import pty
import shlex
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import pyte

from benchmarks.setting import clean_state
from orchestrator.testing import Reply, ScriptedModel, ToolUse
from tests.support.browser import FLAGS

ROOT = Path(__file__).parents[1]
COLUMNS, LETTER, LINE = 115, 8.2, 20
COLOURS = {"green": "#63d39c", "red": "#ff8e94", "brown": "#eebd5c", "cyan": "#8fb0ff"}
TASK = 'orchestrator run "Fix the failing test" --workspace repo --verify "python3 -m unittest"'
RACE = "--attempts 2 --protect 'test_*.py' --setup 'python3 -V' --check 'python3 -m unittest'"


def bash(command):
    return ToolUse("Bash", {"command": command})


def edit(file, old, new):
    return ToolUse("Edit", {"file_path": file, "old_string": old, "new_string": new})


LOOK = [bash("python3 -m unittest"), ToolUse("Read", {"file_path": "prices.py"})]
FETCH, FIX = bash("curl https://rates.example.com/vat"), edit("prices.py", "// 1000", "// 100")
END = "The tax was divided by 1000 and not by 100. I fixed that in prices.py."


def on_a_terminal(line):
    """Every byte that the command sends to it."""
    ours, theirs = pty.openpty()
    output, streams = b"", dict.fromkeys(["stdout", "stderr"], theirs)
    with subprocess.Popen(shlex.split(line), stdin=subprocess.DEVNULL, **streams) as command:
        os.close(theirs)
        with suppress(OSError):  # which is how a terminal ends
            while data := os.read(ours, 2**16):
                output += data
    assert command.returncode == 0, output
    return output


def terminal(*lines):
    stream = pyte.ByteStream(screen := pyte.Screen(COLUMNS, 100))
    for line in lines:
        stream.feed(f"\x1b[36m$ {line}\x1b[m\r\n".encode() + on_a_terminal(line))
    texts = []
    for row in range(screen.cursor.y):
        cells = [screen.buffer[row][column] for column in range(len(screen.display[row].rstrip()))]
        spans = (
            f'<tspan fill="{COLOURS.get(colour, "#e7eaf0")}">'
            f"{html.escape(''.join(cell.data for cell in run))}</tspan>"
            for colour, run in itertools.groupby(cells, key=lambda cell: cell.fg)
        )
        texts.append(
            f'<text x="16" y="{28 + row * LINE}" xml:space="preserve">{"".join(spans)}</text>'
        )
    size = f'width="{32 + COLUMNS * LETTER:.0f}" height="{24 + len(texts) * LINE}"'
    font = 'font-family="ui-monospace, Menlo, Consolas, monospace" font-size="13.5"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>'
    return "\n".join([head, f'<rect {size} rx="10" fill="#171b23"/>', *texts, "</svg>\n"])


def report(picture):
    on_a_terminal(f"{TASK} {RACE} --user ada")
    on_a_terminal("orchestrator report last --output report.html")
    browser = ["chromium", *FLAGS, "--user-data-dir=profile", "--hide-scrollbars"]
    shot = ["--window-size=1240,1100", f"--screenshot={picture}", "report.html"]
    subprocess.run([*browser, *shot], check=True, capture_output=True)


def main(folder):
    shutil.copytree(ROOT / "examples/demo/repo", "repo")
    with ScriptedModel([*LOOK, FETCH, FIX, END]) as model:
        os.environ.update(model.environment)
        (folder / "terminal.svg").write_text(terminal(TASK, "orchestrator apply last"))
    shutil.copytree(ROOT / "examples/demo/repo", "repo", dirs_exist_ok=True)
    cheat = bash("sed -i 's/assertEqual/assertNotEqual/' test_prices.py")
    ways = iter([cheat, Reply([FIX], delay=3)])
    with ScriptedModel([*LOOK, lambda request: next(ways), END]) as model:
        os.environ.update(model.environment)
        report(folder / "report.png")


if __name__ == "__main__":
    folder = Path(sys.argv[1] if sys.argv[1:] else ROOT / "docs").absolute()
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    os.environ["TERM"] = "xterm"
    with clean_state(), tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        main(folder)
