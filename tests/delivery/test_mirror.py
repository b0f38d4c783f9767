"""A git URL as the workspace."""

import json
import os
import secrets
import socket
import threading
import time

import anyio
import pytest

from orchestrator import ConfigError, LimitError, Sandbox, SandboxPool, run_batch
from orchestrator.config.workspace import WorkspaceSettings
from orchestrator.guard.remote import Remote
from orchestrator.workspace.checkout import mirror
from tests.cli.in_process import command
from tests.delivery.project import FILES, FIX
from tests.support.agents import bash
from tests.workspace.checkouts import my_git
from tests.workspace.trees import Link, Program, read, write


def files_at(url, **limits):
    with mirror.checked_out(Remote.parse(url), WorkspaceSettings(**limits)) as folder:
        return read(folder)


def test_a_branch_a_tag_and_a_commit(forge):
    first = forge.commit("main", {"v": "1"})
    forge.git("-c", "user.name=A", "-c", "user.email=a@example.com", "tag", "-am", "One", "v1")
    forge.commit("next/x", {"v": "2", "more": ""})
    forge.commit("main", {"v": "3"})
    for ref, content in [("#next/x", b"2"), ("", b"3"), ("#v1", b"1"), (f"#{first}", b"1")]:
        files = files_at(forge.url + ref)
        assert (files["v"], "more" in files) == (content, content == b"2")
    with pytest.raises(ConfigError, match=r"Cannot fetch .*#nope.*Name a branch"):
        files_at(forge.url + "#nope")


def test_a_second_run_fetches_only_what_is_new(forge):
    forge.commit("main", {"large": secrets.token_hex(500_000)})
    files_at(forge.url)
    assert forge.bytes_sent > 500_000
    forge.commit("main", {"new": "1"})
    forge.seen.clear()
    assert files_at(forge.url).keys() == {*FILES, "large", "new"}
    assert forge.bytes_sent < 5000


def test_a_mirror_is_no_way_round_a_login(forge, monkeypatch):
    url = f"{forge.url}#{forge.tip('main')}"
    assert files_at(url)
    monkeypatch.setenv("GIT_SERVER_TOKEN", "revoked")
    with pytest.raises(ConfigError, match=r"Authentication failed.*your own git credentials"):
        files_at(url)


def test_a_login_in_the_url_is_used_and_kept_nowhere(forge, home, state_folder, monkeypatch):
    monkeypatch.setenv("GIT_CONFIG_COUNT", "0")
    my_git(home, "config", "--global", "credential.helper", "store")
    assert files_at(forge.url.replace("//", f"//me:{forge.token}@"))
    assert forge.token.encode() not in b"".join({**read(state_folder), **read(home)}.values())
    with pytest.raises(ConfigError) as refusal:
        files_at(forge.url.replace("//", "//me:hunter2@"))
    assert "hunter2" not in str(refusal.value)


def test_a_name_in_the_url_leaves_the_password_to_the_users_helper(forge, home, monkeypatch):
    assert files_at(forge.url.replace("//", "//me@"))
    write(home, {"ask": Program(b'#!/bin/sh\necho "$GIT_SERVER_TOKEN"')})
    monkeypatch.setenv("GIT_CONFIG_COUNT", "0")
    monkeypatch.setenv("GIT_ASKPASS", str(home / "ask"))
    assert files_at(forge.url.replace("//", "//me@"))


def test_folders_too_deep_to_remove_are_never_made(forge):
    forge.commit("deep", {"a/" * 1200 + "f": ""})
    with pytest.raises(LimitError, match="levels deep"):
        files_at(f"{forge.url}#deep")
    assert files_at(forge.url)


def test_the_users_own_ssh_and_shorthands(forge, home, monkeypatch):
    ssh = Program(f'#!/bin/sh\necho "$@" >> ~/asked; cd {forge.folder}; eval "$2"\n'.encode())
    monkeypatch.setenv("GIT_SSH_COMMAND", str(write(home, {"bin/connect": ssh}) / "bin/connect"))
    monkeypatch.setenv("GIT_SSH_VARIANT", "simple")
    my_git(home, "config", "--global", "url.git@git.example.com:acme/.insteadOf", "work:")
    assert files_at("work:app.git#main").keys() == FILES.keys()
    assert (home / "asked").read_text() == "git@git.example.com git-upload-pack 'acme/app.git'\n"


def test_init_reads_a_url(forge, tmp_path):
    forge.commit("main", {"requirements.txt": "six\n"})
    assert command("init", "--workspace", forge.url, tmp_path / "c.toml").returncode == 0
    assert "requirements.txt" in (tmp_path / "c.toml").read_text()


def test_nothing_that_the_repository_supplies_runs(forge, home, tmp_path, caplog):
    mark, clone = tmp_path / "ran", tmp_path / "clone"
    for key, value in {
        "filter.lfs.smudge": f"touch {mark}; cat",
        "core.hooksPath": "hooks",
    }.items():
        my_git(home, "config", "--global", key, value)
    my_git(tmp_path, "clone", forge.url, clone)
    hook = Program(f"#!/bin/sh\ntouch {mark}\n".encode())
    hooks = ["post-checkout", "reference-transaction", "post-index-change"]
    modules = f'[submodule "s"]\npath = s\nurl = {forge.origin}/other.git\n'
    write(clone, {".gitattributes": "* filter=lfs\n", ".gitmodules": modules, "up": Link("..")})
    my_git(write(clone, {f"hooks/{name}": hook for name in hooks}), "add", ".")
    my_git(clone, "update-index", "--add", "--cacheinfo", f"160000,{forge.tip('main')},s")
    my_git(clone, "commit", "-m", "Traps")
    my_git(clone, "push")
    mark.unlink()  # the user's own git sprang them
    for _ in range(2):
        with mirror.checked_out(Remote(forge.url), WorkspaceSettings()) as folder:
            assert read(folder)["up"] == Link("..")
            mirror.warn_of_gaps(folder)
    assert not mark.exists()
    assert not any("other.git" in request.path for request in forge.seen)
    assert "Submodules are not fetched" in caplog.text
    assert "LFS files are pointers" in caplog.text


def push_tree(forge, rows):
    tree = forge.git("mktree", input=rows)
    person = ["-c", "user.name=A", "-c", "user.email=a@example.com"]
    forge.git("update-ref", "refs/heads/main", forge.git(*person, "commit-tree", tree, "-m", "x"))
    return tree


def test_a_tree_that_stands_for_billions_of_files_is_refused(forge):
    entry = f"100644 blob {forge.git('hash-object', '-w', '--stdin')}"
    for _ in range(10):
        entry = "40000 tree " + push_tree(forge, "".join(f"{entry}\t{n}\n" for n in range(10)))
    with pytest.raises(LimitError, match=r"workspace\.max_files"):
        files_at(forge.url, max_files=1000)


def test_a_tree_cannot_write_the_mirrors_settings(forge, state_folder):
    blob = forge.git("hash-object", "-w", "--stdin", input="[core]\nfsmonitor = planted\n")
    inner = forge.git("mktree", input=f"100644 blob {blob}\tconfig")
    push_tree(forge, f"40000 tree {inner}\t.git")
    with pytest.raises(ConfigError, match="invalid path"):
        files_at(forge.url)
    assert b"planted" not in next(state_folder.glob("mirrors.1/*/.git/config")).read_bytes()


def test_what_a_killed_process_left_is_put_right(forge, state_folder):
    files_at(forge.url)
    (folder,) = state_folder.glob("mirrors.1/*/")
    assert os.listdir(folder) == [".git"]
    write(folder, {"stale": "1", ".git/index.lock": "", ".git/HEAD.lock": ""})
    assert files_at(forge.url).keys() == FILES.keys()


def test_only_a_mirror_that_is_long_unused_goes(forge, state_folder):
    files_at(forge.url)
    assert mirror.trim(dry_run=False) == []
    os.utime(next(state_folder.glob("mirrors.1/*.lock")), (0, time.time() - 31 * 86400))
    assert mirror.trim(dry_run=True) == mirror.trim(dry_run=False) != []
    assert list(state_folder.glob("mirrors.1/*/")) == []
    assert files_at(forge.url)


@pytest.mark.engine
async def test_a_cancellation_stops_a_fetch(home, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        hung_up = threading.Event()

        async def watch():
            client, _ = await anyio.to_thread.run_sync(silent.accept)
            tasks.cancel_scope.cancel()
            threading.Thread(target=lambda: (client.makefile("rb").read(), hung_up.set())).start()

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(watch)
            async with Sandbox(workspace=f"http://127.0.0.1:{silent.getsockname()[1]}/app"):
                pytest.fail("There was nothing to fetch.")
        assert hung_up.wait(20)


@pytest.mark.engine
async def test_the_python_api(forge, script, tmp_path):
    script(bash(FIX), "Fixed")
    async with Sandbox(workspace=forge.url) as box:
        assert (await box.exec(["git", "remote"])).stdout == ""
        await box.exec(["sh", "-c", FIX])
    changes = await box.changes()
    with pytest.raises(ConfigError, match="from a URL"):
        changes.apply()
    my_git(tmp_path, "clone", forge.url, "clone")
    assert changes.apply(to=tmp_path / "clone", branch="fix") == ["prices.py"]
    async with SandboxPool(size=1, workspace=forge.url) as pool:
        await pool.ready()
        async with pool.acquire() as box:
            assert await box.read_file("prices.py") == FILES["prices.py"].encode()
    assert json.loads(command("show", box.run_id, "--json").stdout)["workspace"] == forge.url

    urls = [forge.url, f"{forge.url}#main", f"{forge.url}#nope"]
    lines = (json.dumps({"id": url, "prompt": "Go", "workspace": url}) for url in urls)
    (tasks := tmp_path / "tasks.jsonl").write_text("\n".join(lines))
    results = await run_batch(tasks)
    assert [each.changed_files for each in results] == [["prices.py"], ["prices.py"], []]
    assert results[2].status == "misconfigured"


@pytest.mark.engine
def test_exec_and_a_dev_container(forge, cli):
    forge.commit("main", {".devcontainer.json": '{"containerEnv": {"WORD": "theirs"}}'})
    done = cli("exec", "--workspace", forge.url, "--devcontainer", "sh", "-c", "echo $WORD *.py")
    assert done.stdout == "theirs prices.py\n", done.stderr
