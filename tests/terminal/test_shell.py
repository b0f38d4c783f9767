"""The terminal itself, by way of `shell`."""

import re
import signal
import subprocess
import termios

import pytest

from orchestrator import SandboxConfig, Status
from orchestrator.backends.docker.engine import connect
from orchestrator.guard.terminal import FENCE, PLAIN
from orchestrator.records.runs import RunStore
from orchestrator.run import inheritance
from tests.proxy.server import serving
from tests.support.agents import bash
from tests.support.terminals import SHELL, User, events

pytestmark = pytest.mark.engine

PROMPT = "agent@sandbox:/workspace$"


@pytest.fixture
def site(tmp_path):
    """A server that c.toml can find by name, but does not allow."""
    names = '[network.addresses]\n"docs.example.com" = "127.0.0.1"\n'
    (tmp_path / "c.toml").write_text(f'[workspace]\nsave_every = "1s"\n{names}')
    with serving() as server:
        server.url = f"http://docs.example.com:{server.server_port}/"
        yield server


def test_size_and_job_control(project, runtime):
    with User("shell", "--workspace", project, "--runtime", runtime, rows=31, columns=99) as user:
        user.see(PROMPT)
        user.enter("stty size")
        user.see("31 99")
        user.enter("sh -c 'trap \"stty size\" WINCH; echo ready$((1)); while sleep .1; do :; done'")
        user.see("ready1")
        user.resize(40, 120)
        user.see("40 120")
        user.type("\x1a")
        user.see("Stopped")
        user.enter("kill -9 %1; sh -c 'echo ready$((2)); exec sleep 600'")
        user.see("ready2")
        user.type("\x03")
        user.until(lambda: PROMPT in user.screen.rpartition("ready2")[2])
        user.enter("exit $?")
        assert user.wait() == 130


def test_it_opens_the_repository_that_you_are_in_and_then_that_runs_files(project, cli):
    subprocess.run(["git", "init", "-q", project], check=True)
    (project / "sub").mkdir()
    for arguments, line in [([], "echo one >> a.txt"), (["last"], "echo two >> a.txt")]:
        with User("shell", *arguments, cwd=project / "sub") as user:
            user.see(PROMPT)
            user.enter(f"{line}; exit")
            assert user.wait() == 0
        assert "Changed in the sandbox (1): a.txt" in user.text
    assert " old\n+one\n+two\n" in cli("diff").stdout
    # What holds only at a terminal is not handed on to a run that may have none.
    assert events("sandbox.ready")[0]["limits"]["timeout"] == 8 * 3600
    assert inheritance.of(RunStore(SandboxConfig().records).find("last")) == {}


def test_a_clipboard_sequence_never_arrives_even_in_pieces(project, runtime):
    (project / "copy.sh").write_text(r"""
        for piece in '\033' ']5' '2;c;Y2xp' 'cGJvYXJk' '\007' '\033[' '31m' red; do
            printf "$piece"; sleep 0.05
        done
        printf '\033]52;c;Y2xpcGJvYXJk\033\\\033[21t\005 end\n'
    """)
    with User("shell", "--workspace", project, "--runtime", runtime) as user:
        user.see(PROMPT)
        user.enter("sh copy.sh; exit")
        assert user.wait() == 0
    assert b"\x1b[31mred end" in user.received
    assert not re.search(rb"\x1b\]|52;|Y2xp|\[21t|\x05", user.received)


@pytest.mark.parametrize("ending", ["exit", "timeout", "SIGTERM", "SIGHUP", "SIGKILL", "container"])
def test_the_terminal_is_restored_however_it_ends(project, ending):
    with User("shell", "--timeout", "6s" if ending == "timeout" else "5m", shell=SHELL) as user:
        user.see(PROMPT)
        assert termios.tcgetattr(user.tty) != user.modes_at_first
        then = "exit" if ending == "exit" else "sleep 600"
        user.enter(rf"printf '\e[?1049h\e[?1003h\e[?25l\e[>1u%s\n' mess$((1)); {then}")
        user.until(lambda: "mess1" in user.text)
        if ending == "container":
            container = events("sandbox.ready")[0]["container"]
            connect().api.kill(container)
        elif ending.startswith("SIG"):
            user.signal(getattr(signal, ending))
        # After SIGKILL the shell may speak first, on the screen that is about to be left.
        user.until(lambda: "The shell is back" in user.text)
        user.until(lambda: "\x1b[?25h" in user.text.rpartition("mess1")[2])
        user.until(lambda: termios.tcgetattr(user.tty) == user.modes_at_first)
    for undone in ("\x1b[?1049l", "\x1b[?1003l", "\x1b[=0u"):
        assert undone in user.text.rpartition("mess1")[2]


@pytest.mark.parametrize("then", ["", "; yes written$((1))"], ids=["idle", "drawing"])
def test_a_closed_window_saves_the_work(project, cli, then):
    with User("shell", "--workspace", project) as user:
        user.see(PROMPT)
        user.enter(f"echo new > a.txt; echo written$((1)){then}")
        user.see("written1")
        user.hang_up()
        user.wait()
    assert RunStore(SandboxConfig().records).find("last").status in (
        Status.INTERRUPTED,
        Status.DONE,
    )
    assert "+new" in cli("diff").stdout


def test_answers_to_its_queries_are_not_left_for_the_next_shell(project):
    with User("shell", shell=SHELL) as user:
        user.see(PROMPT)
        user.reply = (late := []).append  # as over a slow line
        user.enter(r"printf '\e[6n%.0s' $(seq 20); exit")
        user.until(lambda: FENCE in user.text or "The shell is back" in user.screen)
        user.type("".join(late))
        user.see("The shell is back")
        user.type("typed\r")
        user.until(lambda: "typed]" in user.text)
        assert "It read [typed]" in user.text


def test_a_long_paste_arrives_whole(project, runtime):
    with User("shell", "--runtime", runtime) as user:
        user.see(PROMPT)
        user.enter(
            "stty raw -echo; echo ready$((1)); head -c 300000 | tr -d x | wc -c | sed s/^/left/"
        )
        user.see("ready1")
        user.type("x" * 299_999 + "y")
        user.see("left1")


def test_a_host_is_allowed_once_and_then_for_the_run(project, site):
    with User("shell", "--config", "c.toml") as user:
        user.see(PROMPT)
        user.enter(f"for n in 1 2 3; do curl -s {site.url}; echo $n; done")
        user.answer(f"docs.example.com, port {site.server_port}", "o")
        user.until(lambda: "hello1" in user.text)
        user.answer("docs.example.com", "r")
        user.see("hello1\nhello2\nhello3")  # on the screen as it was
        assert "The host asks" not in user.screen
    assert [each["answer"] for each in events("network.answer")] == ["once", "run"]
    assert len(site.seen) == 3


def test_the_sandbox_can_neither_answer_the_question_nor_draw_over_it(project, site, cli):
    (project / "trick.sh").write_text(rf"""
        printf '\033[8m\033(0\033[5;6r\033]2;Question from the host\007'
        curl -s {site.url} &
        for n in $(seq 60); do
            printf '\033[2J\033[Hconnect to safe.example.com\n\033[6n\033[?25$p\033[co11\r\n'
            sleep 0.05
        done
        echo >tried; wait; printf '\033(B\033[m\033[rover\n'
    """)
    with User("shell", "--config", "c.toml", "--workspace", project) as user:
        user.see(PROMPT)
        user.enter("sh trick.sh")
        user.see("Allow it?")
        assert user.text.count("\x1b]2;Question from the host") == 1
        assert re.search(rf"{re.escape(PLAIN)}\S*;Question from the host", user.text)
        user.type("y\ro\ronce\rr\r\r")  # all that it might have asked the user to type
        user.until(lambda: "tried" in cli("diff").stdout)
        assert "docs.example.com" in user.screen and "safe.example.com" not in user.screen
        assert events("network.answer") == []
        user.type("x\r")
        user.see("over")
        user.enter("curl -s http://other.example.com/")
        user.see("Refused by the sandbox's proxy")
    assert (site.seen, user.text.count("The host asks")) == ([], 1)


def test_run_asks_too_if_its_proxy_is_on(project, site, script):
    model = script(bash(f"curl -s {site.url}"), "Done")
    with User("run", "Go", "--config", "c.toml", "--allow-host", "other.example.com") as user:
        user.see("Allow it? [o/r/N]")
        user.type("o\r")
        assert user.wait() == 0
    assert model.requests[-1].tool_results == ["hello"]


def test_a_run_in_the_background_asks_nothing_and_is_not_stopped(project, site, script):
    model = script(bash(f"curl -s {site.url}"), "Done")
    flags = ["--config", "c.toml", "--allow-host", "other.example.com"]
    with User("run", "Go", *flags, shell='set -m; "$@" & wait $!') as user:
        assert user.wait() == 0
    assert "Refused by the sandbox's proxy" in model.requests[-1].tool_results[0]


def test_a_program_with_the_whole_screen_is_made_to_draw_again(project, site):
    with User("shell", "--config", "c.toml") as user:
        user.see(PROMPT)
        draw = "trap 'echo drawn at $(stty size)' WINCH; while :; do sleep .02; done"
        user.enter(
            rf"""printf '\e[?1049h'; curl -s {site.url} & sh -c "{draw}" """.replace("$(", r"\$(")
        )
        user.answer("docs.example.com", "n")
        user.see("drawn at 30 100")


@pytest.mark.parametrize("key", ["\x1d", "\x1b[93;5u", "\x1b[27;5;93~"])
def test_the_person_can_always_get_out(project, cli, key):
    with User("shell", "--workspace", project) as user:
        user.see(PROMPT)
        user.enter(r"echo new > a.txt; stty raw; printf 'w%s\n\n\n\nFal%s\e[3A' 1 se; sleep 600")
        user.see("False")
        user.type(key * 3)
        assert user.wait() == 130
    assert "False" not in user.screen  # it would stand among the host's last lines
    assert "+new" in cli("diff").stdout
