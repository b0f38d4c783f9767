"""The git server that other tests push to, tried with git itself."""

import os
import random
import subprocess

from tests.support.forges import GitServer


def git(folder, variables, *args):
    plain = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    command = ["git", "-c", "user.name=A", "-c", "user.email=a@example.com", *args]
    return subprocess.run(command, cwd=folder, env=plain | variables, capture_output=True)


def test_only_the_token_clones_and_pushes(tmp_path):
    with GitServer(tmp_path / "served") as server:
        server.commit("main", {"a.txt": "é\n"})
        right, clone = server.environment, tmp_path / "app"
        wrong = right | {"GIT_SERVER_TOKEN": "wrong"}
        assert git(tmp_path, wrong, "clone", server.url).returncode
        assert server.bytes_sent == 0
        assert not git(tmp_path, right, "clone", "--depth=1", server.url).returncode
        assert (clone / "a.txt").read_text() == "é\n"

        (clone / "a.txt").write_bytes(random.Random(0).randbytes(2**21))  # so sent in chunks
        git(clone, right, "commit", "-am", "Grow")
        assert git(clone, wrong, "push", "origin", "HEAD:topic").returncode
        assert server.tip("topic") is None
        assert not git(clone, right, "push", "origin", "HEAD:topic").returncode
        assert server.git("log", "-1", "--format=%s", "topic") == "Grow"
        assert server.bytes_received > 2**21
