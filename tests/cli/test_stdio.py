"""The commands between other programs: pipes that are idle, slow, closed or non-blocking."""

import json
import os
import select
import shlex
import subprocess
import sys
import time
from subprocess import DEVNULL, PIPE

import pytest

from orchestrator.cli.prompt import compose
from orchestrator.errors import ConfigError
from tests.cli.in_process import command
from tests.support.agents import bash

COMMAND = [sys.executable, "-m", "orchestrator"]
LINE = shlex.join(COMMAND)
UNREAD = "stdin was not read"


def shell(line):
    return subprocess.run(["bash", "-c", line], stdin=DEVNULL, capture_output=True, text=True)


def through_a_full_pipe(arguments, stream="stdout"):
    """The exit code and the bytes, read only once a non-blocking pipe has had no room left."""
    ours, theirs = os.pipe()
    os.set_blocking(theirs, False)
    with subprocess.Popen([*COMMAND, *arguments], stdin=DEVNULL, **{stream: theirs}) as process:
        while select.select([], [theirs], [], 0)[1] and process.poll() is None:
            time.sleep(0.02)
        assert not os.get_blocking(theirs)  # whoever shares it relies on that
        os.close(theirs)
        with open(ours, "rb") as pipe:
            data = pipe.read()
    return process.returncode, data


@pytest.mark.engine
def test_piped_input_is_attached_to_a_run_and_a_resume(script, cli, tmp_path):
    model = script("Done", "Done again")
    (notes := tmp_path / "notes é.txt").write_text("from a file")
    done = cli("run", "Explain", "--attach", "-", "--attach", notes, input=b"error \xff 42\n")
    assert done.returncode == 0, done.stderr
    assert UNREAD.encode() not in done.stderr
    for text in ("Explain", '<attachment name="stdin">\nerror \ufffd 42', "from a file"):
        assert text in model.requests[0].prompt
    assert cli("resume", "last", "And this", "--attach", "-", input="error 43").returncode == 0
    assert "error 43" in str(model.requests[-1].body["messages"])


@pytest.mark.parametrize(
    ("prompt", "name", "says"),
    [
        ("-", "-", "only once"),
        ("Go", "/no/such/file", "Cannot read /no/such/file"),
        ("Go", "/", "Is a directory"),
        ("Go", "/dev/null", "is empty"),
        ("Go", "/dev/zero", "larger than gateway.request_size"),
        ("Go", "/proc/self/cmdline", "not UTF-8 text"),
    ],
)
def test_what_cannot_be_attached_is_refused(prompt, name, says):
    with pytest.raises(ConfigError, match=says):
        compose(prompt, [name], 2**20)


def test_an_attachment_that_is_not_all_utf8_is_not_changed_in_silence(tmp_path, capsys):
    file = tmp_path / os.fsdecode(b"caf\xe9.log")
    for encoding, text, warned in [("utf-8", "5 €", False), ("cp1252", "5 \ufffd", True)]:
        file.write_text("5 €", encoding)
        assert text.encode() in compose("Go", [str(file)], 2**20).encode()
        assert ("is not all UTF-8" in capsys.readouterr().err) == warned


@pytest.mark.engine
def test_a_while_read_loop_keeps_its_lines_and_hears_of_them(script):
    model = script("Done")
    done = shell(f'printf "one\\ntwo\\n" | while read task; do {LINE} run "Do $task"; done')
    assert done.stdout == "Done\nDone\n"
    assert ["Do two" in request.prompt for request in model.requests] == [False, True]
    assert done.stderr.count(UNREAD) == 1
    assert "--attach -" in done.stderr


@pytest.mark.engine
@pytest.mark.parametrize("late", [b"", b"a slow build's log"])
def test_an_idle_pipe_does_not_hang_a_run(script, late):
    ours, theirs = os.pipe()[::-1]
    script(lambda request: (os.write(ours, late), "Done")[1])
    done = subprocess.run([*COMMAND, "run", "Go"], stdin=theirs, capture_output=True, text=True)
    os.close(ours), os.close(theirs)
    assert (done.stdout, UNREAD in done.stderr) == ("Done\n", bool(late))


@pytest.mark.engine
@pytest.mark.parametrize(("stream", "to"), [("stdout", 1), ("stderr", 2)])
def test_exec_waits_for_a_non_blocking_reader(stream, to, tmp_path):
    line = ["exec", "--workspace", tmp_path, "sh", "-c", f"head -c 8M /dev/zero >&{to}"]
    assert through_a_full_pipe(line, stream) == (0, bytes(8 * 2**20))


@pytest.mark.engine
def test_so_do_the_other_commands(cli):
    code, data = through_a_full_pipe(["exec", "--json", "sh", "-c", "seq 99999 | tee numbers"])
    assert (code, len(json.loads(data)["stdout"].split())) == (0, 99999)
    assert through_a_full_pipe(["diff", "last"]) == (0, cli("diff", "last", input=b"").stdout)


@pytest.mark.engine
def test_an_empty_non_blocking_stdin_is_not_a_closed_one():
    theirs, ours = os.pipe()
    os.set_blocking(theirs, False)
    line = [*COMMAND, "exec", "sh", "-c", "echo ready; cat"]
    with subprocess.Popen(line, stdin=theirs, stdout=PIPE) as process:
        assert process.stdout.readline() == b"ready\n"
        os.write(ours, b"late")
        os.close(ours), os.close(theirs)
        assert process.stdout.read() == b"late"


@pytest.mark.engine
def test_a_reader_that_leaves_or_a_full_disk_gets_no_traceback(cli):
    run = json.loads(cli("exec", "--json", "sh", "-c", "seq 99999 > numbers").stdout)["run_id"]
    done = shell(f"set -o pipefail; {LINE} diff {run} | head -c 4")
    assert (done.returncode, done.stdout, done.stderr) == (141, "diff", "")
    done = shell(f"{LINE} diff {run} > /dev/full")
    assert (done.returncode, done.stderr) == (
        1,
        "error: Cannot write to stdout: No space left on device.\n",
    )


@pytest.mark.engine
@pytest.mark.parametrize(("gone", "code"), [("stdout", 141), ("stderr", 0)])
def test_a_run_outlives_its_reader(script, gone, code):
    script(bash("echo kept > made"), "Done")
    ours, theirs = os.pipe()
    os.close(ours)
    streams = {"stdin": DEVNULL, "stdout": PIPE, "stderr": PIPE, gone: theirs}
    done = subprocess.run([*COMMAND, "run", "Go"], **streams)
    os.close(theirs)
    assert done.returncode == code
    assert done.stdout == b"Done\n" or b"Changed (1): made" in done.stderr
    assert "+kept" in command("diff", "last").stdout


@pytest.mark.engine
def test_closed_descriptors_are_not_taken_for_the_commands_own_files():
    assert shell(f"{LINE} exec sh -c 'cat; seq 9999; seq 9999 >&2' <&- >&- 2>&-").returncode == 0
    assert command("audit", "verify", "last").stdout.startswith("Intact and complete")
