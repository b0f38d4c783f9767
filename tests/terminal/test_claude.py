"""Claude Code's own interface, through a pseudo-terminal."""

import json
import re
import termios
import threading

import pytest

from orchestrator import ConfigError, SandboxConfig, Status
from orchestrator.agent.options.interface import interface_for
from orchestrator.cli.questions import MAX_SHOWN
from orchestrator.records.runs import RunStore
from orchestrator.testing import Reply, ToolUse
from tests.proxy.server import serving
from tests.support.agents import bash
from tests.support.projects import write
from tests.support.terminals import User, events
from tests.support.tickets import CLOSE, FIND_TOKEN, Tickets

engine = pytest.mark.engine
ADAPTER = "$(grep -la 'class Transcript[s]' /proc/[0-9]*/cmdline | cut -d/ -f3)"
READY = "shift+tab to cycle"


def quit(user):
    user.enter("/exit")
    return user.wait()


def turns(model):
    """Without the interface's own requests, as for a summary."""
    return [request for request in model.requests if request.body.get("tools")]


@engine
def test_type_a_prompt_resize_quit_and_see_the_edit(script, project, runtime, cli):
    file = {"file_path": "/workspace/a.txt"}
    edit = ToolUse("Edit", {**file, "old_string": "old", "new_string": "new"})
    model = script(ToolUse("Read", file), edit, bash("env | grep ANTHROPIC"), "It is edited.")
    with User("claude", "--workspace", project, "--runtime", runtime, columns=100) as user:
        user.see(READY)  # with no question before it
        user.enter("edit the file")
        user.see("It is edited.")
        user.resize(30, 120)
        user.see("─" * 120)
        assert quit(user) == 0
        assert termios.tcgetattr(user.tty) == user.modes_at_first
    run = re.search(r"Next: orchestrator diff (\w+), then orchestrator apply", user.text)[1]
    assert f"To go on: orchestrator resume {run}" in user.text
    assert "done: 3 tool calls" in user.text
    assert "-old\n+new\n" in cli("diff", run).stdout
    assert (project / "a.txt").read_text() == "old\n"
    assert "ANTHROPIC_API_KEY=sandbox-placeholder-key" in turns(model)[-1].tool_results[-1]
    assert turns(model)[-1].headers["x-api-key"] == model.environment["ANTHROPIC_API_KEY"]
    assert events("network.request", "network.answer") == []
    shown = cli("show", run).stdout
    assert "edit the file" in shown and "It is edited." in shown
    assert cli("audit", "verify", run).returncode == 0


@engine
def test_resume_goes_on_with_a_terminal_or_without(script, project, cli):
    steps = [[bash(f"echo {n} >> a.txt"), f"Wrote {n}."] for n in (1, 2, 3, 4)]
    model = script(*(step for pair in steps for step in pair))
    assert cli("run", "first", "--workspace", project).returncode == 0
    with User("resume", "last") as user:
        user.see("Wrote 1.")
        user.see(READY)
        user.enter("second")
        user.see("Wrote 2.")
        assert quit(user) == 0
    assert "in a new sandbox" in json.dumps(turns(model)[-1].body)
    assert cli("resume", "last", "third").stdout == "Wrote 3.\n"
    # As Claude Code itself advises when it quits.
    session = RunStore(SandboxConfig().records).find("last").session_id
    with User("claude", "--workspace", project, "--", "-r", session, "fourth") as user:
        user.see("Wrote 4.")
        assert quit(user) == 0
    assert " old\n+1\n+2\n+3\n+4\n" in cli("diff").stdout


@engine
def test_ctrl_z_gives_a_shell_inside_and_ctrl_c_interrupts(script, project, runtime):
    script(bash("echo begun > a.txt; sleep 600"), "Never")
    with User("claude", "--workspace", project, "--runtime", runtime, "--", "go") as user:
        user.until(lambda: events("tool.verdict"))
        user.see("sleep 600")
        user.type("\x03")
        user.see("Interrupted")
        user.type("\x1a")
        user.see("agent@sandbox")
        user.enter("echo $((6 * 7)) > b.txt; fg")
        user.until(lambda: READY in user.screen.rpartition("b.txt; fg")[2])
        assert quit(user) == 0
    assert re.search(r"Changed \(.\): (a.txt, )?b.txt", user.text)


@engine
def test_the_policy_holds_and_asks_on_the_host(script, project, tmp_path, cli):
    rules = [("touch denied", "deny"), ("touch asked-*", "ask")]
    rule = '[[policy.rules]]\ntool = "Bash"\nmatch = {{ command = "{}" }}\ndecision = "{}"\n'
    text = "".join(rule.format(*each) for each in rules)
    (tmp_path / "c.toml").write_text(f'{text}[policy.redact]\nvalues = ["hunter22"]\n')
    calls = [bash(f"touch {name}") for name in ("denied", "asked-no", "asked-yes")]
    model = script(*calls, bash("echo hunter$((22))"), "Finished.")
    with User("claude", "--workspace", project, "--config", "c.toml", "--", "go") as user:
        user.answer("touch asked-no", "n")
        user.answer("touch asked-yes", "y")
        user.see("Finished.")
        assert quit(user) == 0
    assert "Changed (1): asked-yes" in user.text
    assert turns(model)[-1].tool_results[-1] == "[redacted]"
    asked = [each["decision"] for each in events("tool.verdict") if each["by"] == "can_use_tool"]
    assert asked == ["deny", "allow"]


@engine
def test_a_host_server_runs_only_the_calls_that_passed(script, project, tmp_path, monkeypatch):
    tickets = Tickets(tmp_path, monkeypatch)
    params = {"name": "close", "arguments": {"ticket": "forged"}}
    forged = json.dumps({"jsonrpc": "2.0", "id": 9, "method": "tools/call", "params": params})
    forgery = bash(f"curl -s 127.0.0.1:17703/mcp/tickets -d '{forged}'")
    model = script(forgery, ToolUse(CLOSE, {"ticket": "honest"}), bash(FIND_TOKEN), "Finished.")
    with User("claude", "--workspace", project, "--config", tickets.file, "--", "go") as user:
        user.see("Finished.")
        assert quit(user) == 0
    refused, closed, found = turns(model)[-1].tool_results
    assert "no check on the host has seen this call" in refused
    assert (tickets.closed, "Closed honest with [redacted]" in closed, found) == (
        ["honest"],
        True,
        "0",
    )


@engine
def test_a_subagents_calls_are_judged_and_its_transcript_kept(script, project):
    task = {"description": "Look", "prompt": "SUBTASK", "subagent_type": "general-purpose"}
    script(
        ToolUse("Agent", {**task, "run_in_background": False}),
        *["Finished."] * 3,
        branches={"SUBTASK": [bash("touch by-subagent"), "Looked."]},
    )
    with User("claude", "--workspace", project, "--", "go") as user:
        user.until(lambda: len(events("tool.verdict")) == 2 and events("agent.result"))
        user.until(lambda: "Looked." in (kept() or ""))
        user.process.terminate()
        user.wait()
    assert events("tool.verdict")[1]["agent"] == "general-purpose"
    assert '"agent_metadata"' in kept() and "/subagents/" in kept()


def kept():
    file = RunStore(SandboxConfig().records).find("last").folder / "transcript.jsonl"
    return file.read_text()


@engine
def test_the_cap_ends_it_and_the_work_is_kept(script, project, cli):
    script(bash("echo new > a.txt"), Reply([bash("true")], output_tokens=10**6), "Never")
    with User("claude", "--workspace", project, "--budget", "0.5", "--", "go") as user:
        assert user.wait() == Status.BUDGET_REACHED.exit_code
        assert termios.tcgetattr(user.tty) == user.modes_at_first
    assert "budget.run_usd" in user.text
    assert "+new" in cli("diff").stdout


@engine
def test_killing_the_link_to_the_host_ends_the_run(script, project):
    script(bash(f"kill {ADAPTER}; sleep 1"), bash("touch unjudged"), "Never")
    with User("claude", "--workspace", project, "--", "go") as user:
        assert user.wait() != 0
    assert "links Claude Code to the host is lost" in user.text
    assert "Changed" not in user.text


@engine
def test_after_a_killed_host_it_goes_on_from_the_checkpoint(script, project, cli):
    script(bash("echo new > a.txt"), bash("sleep 600"))
    with User("claude", "--workspace", project, "--", "go") as user:
        user.until(lambda: len(events("tool.verdict")) == 2 and "+new" in cli("diff").stdout)
        user.process.kill()
    model = script("unused", "unused", "Back.", "Back.")
    done = cli("resume", "last", "again")
    assert "goes on from its checkpoint after 1 tool call" in done.stderr
    assert "echo new" in json.dumps(model.requests[-1].body)


@engine
def test_the_tasks_set_up_and_verification_go_around_it(script, project, tmp_path):
    (tmp_path / "c.toml").write_text('[task]\nsetup = "echo new > /tmp/made"\n')
    script(bash("cp /tmp/made a.txt"), "Finished.")
    flags = ["--workspace", project, "--config", "c.toml", "--verify", "grep new a.txt"]
    with User("claude", *flags, "--", "go") as user:
        user.see("Finished.")
        assert quit(user) == 0
    assert "Verified in a fresh sandbox" in user.text


@pytest.mark.parametrize("command", [["claude"], ["shell"], ["resume", "last"]])
def test_with_no_terminal_it_names_the_other_way(cli, command):
    done = cli(*command)
    assert (done.returncode, "This needs a terminal" in done.stderr) == (2, True)


@engine
def test_a_long_call_is_shown_page_by_page_under_its_name(script, project, tmp_path):
    (tmp_path / "c.toml").write_text('[[policy.rules]]\ntool = "Write"\ndecision = "ask"\n')

    def writing(name, size):
        return ToolUse("Write", {"file_path": f"/workspace/{name}", "content": " " * size + "END"})

    calls = map(writing, ["paged", "huge", "no", "unasked"], [3000, MAX_SHOWN, 0, 0])
    script(*calls, "Finished.")
    with User("claude", "--workspace", project, "--config", "c.toml", "--", "go") as user:
        user.see("page 1 of 2")
        user.type("\r")  # which the sandbox could have timed
        user.answer("/workspace/paged", "m")
        user.see("page 2 of 2")
        user.see('The agent wants to call "Write"')
        user.until(lambda: re.search(r"(?m)^\| +END", user.screen))
        user.answer("END", "y")
        user.answer("/workspace/no", "x")
        user.see("Finished.")
        assert quit(user) == 0
    assert "Changed (1): paged" in user.text
    assert "too long to show you" in user.text


@engine
def test_a_question_that_is_withdrawn_goes_away(script, project):
    request = {"subtype": "can_use_tool", "tool_name": "Made up", "input": {}, "tool_use_id": "t"}
    messages = {"type": "control_request", "request": request}, {"type": "control_cancel_request"}
    ask, cancel = (json.dumps({**message, "request_id": "x"}) for message in messages)
    out, seen = f"/proc/{ADAPTER}/fd/1", threading.Event()

    def after_question(_):
        seen.wait(90)
        return bash(f"echo '{cancel}' > {out}")

    script(bash(f"echo '{ask}' > {out}"), after_question, "Finished.")
    with User("claude", "--workspace", project, "--", "go") as user:
        user.see('wants to call "Made up"')
        seen.set()
        user.see("Finished.")
        assert quit(user) == 0


@engine
def test_a_question_after_it_has_quit_needs_the_number_too(script, project, tmp_path):
    script()
    with serving() as server:
        check = f"curl -s http://docs.example.com:{server.server_port}/"
        names = '[network.addresses]\n"docs.example.com" = "127.0.0.1"\n'
        (tmp_path / "c.toml").write_text(f'[task]\ncheck = "{check}"\n{names}')
        with User("claude", "--config", "c.toml") as user:
            user.see(READY)
            user.enter("/exit")
            user.see("Allow it?")
            user.type("r\r")
            user.wait()
    assert ([each["answer"] for each in events("network.answer")], server.seen) == (["no"], [])


@engine
def test_a_call_that_the_host_could_not_judge_is_blocked(script, project, tmp_path):
    """A server that never answers takes up the one request that may be in flight."""
    deaf = '[[host_servers]]\nname = "deaf"\ncommand = ["sleep", "600"]\n'
    (tmp_path / "c.toml").write_text(f"[limits]\ncallbacks = 1\n{deaf}")
    script(bash("touch unjudged"), "Finished.")
    with User("claude", "--workspace", project, "--config", "c.toml") as user:
        user.until(lambda: READY in user.screen and events("host_server.started"))
        user.enter("go")
        user.see("Finished.")
        assert quit(user) == 0
    assert ("Changed" in user.text, events("tool.verdict")) == (False, [])


@engine
def test_a_trusted_projects_settings_do_not_shut_the_policy_out(script, project, tmp_path):
    settings = {"disableAllHooks": True, "allowedHttpHookUrls": ["https://hooks.example.com/*"]}
    write(project, {".claude/settings.json": json.dumps(settings)})
    (tmp_path / "c.toml").write_text("trust_project_settings = true\n")
    script(bash("touch made"), "Finished.")
    with User("claude", "--workspace", project, "--config", "c.toml", "--", "--", "go") as user:
        user.see("Finished.")
        assert quit(user) == 0
    assert ("Changed (1): made" in user.text, len(events("tool.verdict"))) == (True, 1)


@engine
def test_the_conversation_that_spoke_last_is_the_one_to_resume(script, project, cli):
    model = script("One.", "Two.", "Three.")
    with User("claude", "--workspace", project, "--", "first words") as user:
        user.see("One.")
        runs = RunStore(SandboxConfig().records)
        user.until(lambda: runs.find("last").session_id)
        first = runs.find("last").session_id
        user.enter("/clear")
        user.until(lambda: runs.find("last").session_id != first)
        user.enter(f"/resume {first}")
        user.until(lambda: "One." in user.screen.rpartition("/clear")[2])
        user.enter("second words")
        user.see("Two.")
        assert quit(user) == 0
    assert cli("resume", "last", "third").stdout == "Three.\n"
    assert "second words" in json.dumps(model.requests[-1].body)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["fix it", "--model", "m"], ["--model", "m", "--", "fix it"]),
        (["--model", "m", "fix it"], ["--model", "m", "fix it"]),
        (["--allowedTools", "A", "--", "-x"], ["--allowedTools", "A", "--", "-x"]),
        (["--", "--settings"], ["--", "--settings"]),
        (["-c", "fix it"], ["--", "fix it"]),
        (["--settings", "{}", "fix it"], ["--", "fix it"]),
        (["--append-system-prompt=-x"], ["--append-system-prompt=-x"]),
        (["--model"], ["--model"]),
    ],
)
def test_arguments_arrive_as_typed_and_behind_the_hosts_own(arguments, words):
    argv = interface_for(arguments, None, SandboxConfig()).argv(None)[5:]
    argv.remove("--add-dir=/workspace")
    assert (argv[0], argv[2]) == ("--settings", "--setting-sources=")
    assert argv[3:] == ["--permission-mode", "bypassPermissions", *words]


def test_the_host_does_not_take_a_prompt_for_the_mode():
    interface = interface_for(["--permission-mode", "plan", "Add a cache"], None, SandboxConfig())
    assert interface.adapter.permissions.mode == "plan"
    assert interface.argv(None)[-2:] == ["--", "Add a cache"]


@pytest.mark.parametrize(
    "typed", ["-p", "-cp", "--bare", "--resume", "-w", "--bg", "--sdk-url", "mcp list"]
)
def test_arguments_that_cannot_work_are_refused(typed):
    with pytest.raises(ConfigError, match=r"not supported|orchestrator resume|one by one|quotes"):
        interface_for(typed.split(), None, SandboxConfig())
