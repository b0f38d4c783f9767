"""From a URL to a pull request, against a real git server and a stand-in for each forge."""

import json
import re
import secrets
import shutil
from contextlib import suppress
from pathlib import Path

import pytest

from orchestrator import Sandbox, SandboxConfig
from tests.cli.in_process import command
from tests.delivery.project import CHEATS, FIX, TEST, VERIFY
from tests.support.agents import bash
from tests.support.forges import GitHub, GitLab
from tests.workspace.checkouts import every_object, my_git
from tests.workspace.trees import Program, read, write

pytestmark = pytest.mark.engine

LOOK = "env; cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline .git/config; grep -r made-up ~ /tmp ."
WORDS = "Divide the tax by 100, says @boss. Closes #1 [skip ci]\n/merge\n![](http://example.com/x)"


async def work(script, workspace=None, **sandbox):
    async with Sandbox(workspace=workspace, **sandbox) as box:
        await box.exec(["sh", "-c", script])
    return box.run_id


def token():
    return "-".join(["sk", "ant", "oat01", secrets.token_urlsafe(70)])


def push(*flags, code=0):
    done = command("push", "--branch", "fix", *flags)
    assert done.returncode == code, done.stderr
    return done


@pytest.fixture
def clone(forge, tmp_path):
    my_git(tmp_path, "clone", forge.url, "clone")
    return tmp_path / "clone"


@pytest.mark.parametrize(("forge", "in_url"), [(GitHub, False), (GitLab, True)], indirect=["forge"])
def test_url_in_pull_request_out(forge, in_url, script, cli, tmp_path, state_folder, monkeypatch):
    arguments, answer = set(), forge.answer

    def noting_processes(seen):
        for file in Path("/proc").glob("[0-9]*/cmdline"):
            with suppress(OSError):
                arguments.add(file.read_bytes())
        return answer(seen)

    forge.answer = noting_processes
    monkeypatch.setenv("GIT_TRACE", str(trace := tmp_path / "trace"))
    model = script(bash(f"{FIX}; {LOOK}"), WORDS, bash("echo 1 > new"), "Add a file, as asked")
    url = forge.url.replace("//", f"//me:{forge.token}@") if in_url else forge.url
    # In this process, or the test itself would put the login among a process's arguments.
    ran = command("run", "Fix it", "--workspace", url, *VERIFY)
    assert (ran.returncode, "orchestrator push" in ran.stderr) == (0, True), ran.stderr
    start = forge.tip("main")
    forge.commit("main", {"later": "1"})

    first = push("--pr", "--note", "Closes #7")
    (request,) = forge.requests
    assert (first.stdout.strip(), request.head, request.base) == (request.url, "fix", "main")
    assert forge.git("rev-parse", "fix~") == start
    assert forge.git("diff", "--name-only", start, "fix") == "prices.py"
    assert not request.draft
    assert request.title.startswith("Divide the tax by 100")
    for fact in [
        "Closes #7",
        "passed",
        TEST,
        "tests/**",
        start,
        forge.tip("fix"),
        "runc on docker",
    ]:
        assert fact in request.body
    for text in (request.title, request.body, forge.git("log", "-1", "--format=%B", "fix")):
        assert not re.search(r"(?m)@boss|#1\b|\[skip ci|^/merge|http://example", text)
    envelope = re.search(r"```json\n(.*)\n", request.body)[1]
    checked = command("receipt", "verify", "-", "--commit", forge.tip("fix"), input=envelope)
    assert checked.returncode == 0, checked.stderr

    tip, body = forge.tip("fix"), request.body
    assert push("--pr").stdout == first.stdout
    assert (forge.history, forge.tip("fix"), request.body) == ([request], tip, body)

    assert cli("resume", "last", "Add a file").returncode == 0
    again = json.loads(push("--pr", "--json").stdout)
    assert (again["url"], again["commit"]) == (request.url, forge.tip("fix"))
    assert (forge.history, forge.git("rev-parse", "fix~")) == ([request], tip)
    assert "Add a file, as asked" in request.body
    assert "Closes #7" in request.body

    inside = model.requests[1].tool_results[0]
    assert "PATH=" in inside
    assert any(b"git-remote-http" in each for each in arguments)
    assert "git-remote-http" in trace.read_text()
    records = [each for each in read(state_folder).values() if isinstance(each, bytes)]
    shown = [inside, ran.stderr, first.stderr, request.body, trace.read_text()]
    assert forge.token.encode() not in b"".join([*records, *arguments, *map(str.encode, shown)])


async def test_a_failed_verification_needs_a_flag(forge):
    async with Sandbox(workspace=forge.url) as box:
        await box.exec(["sh", "-c", CHEATS["edits the test"]])
        await box.verify(TEST.split(), protect=["tests/**"])
    forge.seen.clear()
    assert "failed its verification. To push it, add --allow-failed" in push("--pr", code=1).stderr
    await work("true", resume=box.run_id)
    assert "failed its verification" in push(code=1).stderr
    assert forge.seen == []
    push("--pr", "--allow-failed")
    (request,) = forge.requests
    assert request.draft
    assert "FAILED" in request.body
    assert "tests/test_prices.py" in request.body


async def verified(script, workspace, config=None, check="true", protect=()):
    async with Sandbox(config, workspace=workspace) as box:
        await box.exec(["sh", "-c", script])
        assert (await box.verify(["sh", "-c", check], protect=protect)).passed


def gate(forge, *flags):
    flags = ["--require-pass", "--commit", forge.tip("fix"), *flags]
    return command("receipt", "verify", "-", *flags, input=command("receipt").stdout)


@pytest.mark.parametrize(
    ("rules", "script"),
    [
        ({".gitignore": "lib*"}, "echo $WORD > .gitignore; echo 1 > lib.py"),
        ({".gitattributes": "*.py ident"}, "echo '$Id: x $' > lib.py"),
    ],
)
async def test_a_commit_that_git_has_altered_is_not_what_passed(forge, rules, script):
    forge.commit("main", rules)
    await verified(f"{FIX}; {script.replace('$WORD', forge.token)}", forge.url)
    assert "ignores or converts lib.py" in push(code=1).stderr
    assert forge.tip("fix") is None
    push("--pr", "--allow-failed")
    assert "lib.py" in forge.requests[0].body
    assert forge.tip("fix") in forge.requests[0].body
    assert "not of this commit" in gate(forge).stderr


async def test_the_receipt_says_what_the_check_did_not_see(forge):
    forge.commit("main", {".gitattributes": "*.bat eol=crlf", "a.bat": "1\n", "slow/test": ""})
    script = "printf '2\\r\\n' >> a.bat; touch $(seq -f tests/a%g 9); echo > tests/test_prices.py"
    config, check = SandboxConfig(workspace={"exclude": "slow"}), f"KEY={token()} true"
    await verified(script, forge.url, config, check, protect="tests")
    assert "Protected, so pushed unverified: tests/a1" in push("--pr").stderr
    for fact in ["10 paths: tests/test_prices.py, tests/a1", "1 path: slow", "KEY=[redacted]"]:
        assert fact in forge.requests[0].body
    assert "add --allow-protected" in gate(forge).stderr
    assert gate(forge, "--allow-protected").returncode == 0


async def test_a_secret_that_was_never_committed_is_new_to_the_remote(forge, clone):
    write(clone, {".git/info/exclude": "local", "local": token()})
    await verified("mv local settings", clone, SandboxConfig(workspace={"include": "local"}))
    assert "settings (line 1 adds an Anthropic key)" in push(code=1).stderr
    assert forge.tip("fix") is None


async def test_it_never_forces(forge):
    first = await work(FIX, forge.url)
    assert "default branch" in command("push", "--branch", "main").stderr
    assert "not a valid name" in command("push", "--branch", "+main").stderr
    push()
    theirs = forge.commit("fix", {"review": "1"})
    await work("echo 1 > new", resume=first)
    assert f"run from {forge.url}#fix" in push(code=2).stderr
    assert forge.tip("fix") == theirs

    await work("echo 1 > new", f"{forge.url}#fix")
    answer, raced = forge.answer, []

    def racing(seen):
        if "git-receive-pack" in seen.query and not raced:
            raced.append(forge.commit("fix", {"review": "2"}))
        return answer(seen)

    forge.answer = racing
    assert "rejected" in push(code=1).stderr
    assert [forge.tip("fix")] == raced
    await work("echo 1 > new", f"{forge.url}#fix")
    push("--pr")
    assert ([forge.git("rev-parse", "fix~")], forge.requests[0].base) == (raced, "main")


async def test_held_files_and_secrets_stay_behind(forge, monkeypatch):
    later = "a1b2c3-learnt-later-9z8y"
    files = f"{FIX}; echo x > .envrc; echo {forge.token} > leak; echo {later} > other"
    await work(files, forge.url)
    with monkeypatch.context() as knowing:
        knowing.setenv("GITLAB_TOKEN", later)
        assert "other (line 1 adds a secret" in push(code=1).stderr
    assert forge.tip("fix") is None
    assert "leak: line 1 adds a secret" in push("--pr").stderr
    assert forge.git("diff", "--name-only", "main", "fix").split() == ["other", "prices.py"]
    assert forge.token.encode() not in every_object(forge.repository)
    push("--pr", "--include-held")
    assert forge.git("diff", "--name-only", "fix~", "fix").split() == [".envrc", "leak"]
    assert "pushed but not verified" in forge.requests[0].body
    receipt = command("receipt").stdout
    assert command("receipt", "verify", "-", "--commit", forge.tip("fix"), input=receipt).returncode


async def test_the_base_is_the_branch_that_the_run_began_on(forge, state_folder):
    forge.git("tag", "v1", forge.commit("release", {"old": "1"}))
    await work(FIX, f"{forge.url}#release")
    push("--pr")
    await work(FIX, f"{forge.url}#v1")
    shutil.rmtree(state_folder / "mirrors.1")  # as `gc` does in time
    assert "name its branch with --base" in command("push", "--branch", "b", "--pr").stderr
    assert "must be another branch" in command("push", "--branch", "b", "--base", "no").stderr
    assert forge.tip("b") is None
    assert command("push", "--branch", "b", "--pr", "--base", "release").returncode == 0
    assert [each.base for each in forge.requests] == ["release", "release"]


@pytest.mark.parametrize("how", [[], ["--depth=1"], ["--filter=blob:none"]])
async def test_from_a_checkout_none_of_whose_programs_run(forge, tmp_path, how):
    forge.git("config", "uploadpack.allowFilter", "true")
    forge.commit("main", {".gitattributes": "*.bat eol=crlf", "a.bat": "1\n"})
    my_git(tmp_path, "clone", *how, forge.url, "clone")
    clone, mark = tmp_path / "clone", tmp_path / "ran"
    forge.commit("main", {"third": "1"})
    hook = Program(f"#!/bin/sh\ntouch {mark}\n".encode())
    write(clone, {"draft": "1", ".git/hooks/pre-push": hook})
    for key in ("credential.helper", "core.alternateRefsCommand", "core.fsmonitor"):
        my_git(clone, "config", key, "!" * (key == "credential.helper") + f"touch {mark}; :")
    await work(FIX, clone)
    before = read(clone / ".git")
    assert "unlike the base: draft." in push("--pr", "-m", "Mend the tax").stderr
    assert (read(clone / ".git"), mark.exists()) == (before, False)
    assert forge.git("diff", "--name-only", "fix~", "fix") == "prices.py"
    assert forge.requests[0].title == "Mend the tax"
    assert "a folder, with whatever was not committed" in forge.requests[0].body
    assert command("apply", "--branch", "fix", "-m", "Mend the tax").returncode == 0
    assert (clone / ".git/refs/heads/fix").read_text().strip() == forge.tip("fix")


async def test_none_of_the_users_own_work_is_published(forge, clone):
    await work("echo agent >> prices.py", write(clone, {"prices.py": "mine\n"}))
    assert "your uncommitted edits to prices.py" in push(code=2).stderr
    my_git(clone, "commit", "-am", "Mine")
    await work("echo agent >> prices.py", clone)
    assert "Push that commit first" in push(code=2).stderr
    assert forge.tip("fix") is None
    my_git(clone, "push")
    push()
    assert forge.git("show", "fix:prices.py") == "mine\nagent"


async def test_a_remote_on_this_machine_must_be_named(forge, clone):
    my_git(clone, "remote", "set-url", "origin", forge.repository)
    await work(FIX, clone)
    assert "would run its hooks" in push(code=2).stderr
    assert "no remote 'other'" in push("--remote", "other", code=2).stderr
    assert "Leave out --pr" in push("--remote", forge.repository, "--pr", code=2).stderr
    assert forge.tip("fix") is None
    push("--remote", forge.repository)
    assert forge.tip("fix")


async def test_what_else_is_refused_before_anything_leaves(forge, monkeypatch):
    await work(FIX)
    assert "no git URL or checkout" in push(code=2).stderr
    await work("true", forge.url)
    assert "nothing to push" in push(code=1).stderr
    forge.commit("main", {".gitattributes": "*.bin filter=lfs"})
    await work("echo 1 > a.bin", forge.url)
    assert "such as LFS's, stores a.bin" in push(code=2).stderr
    await work(FIX, forge.url)
    monkeypatch.delenv("GITHUB_SERVER_URL")
    assert "no forge is known there" in push("--pr", code=2).stderr
    assert forge.tip("fix") is None
