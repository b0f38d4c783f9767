"""A user with git settings of their own, and checkouts whose files differ from what is stored."""

import codecs
import json
import os
import re
import subprocess
from pathlib import Path

from tests.workspace.trees import write

ROT13 = "tr a-zA-Z n-za-mN-ZA-M"


def rot13(text):
    return codecs.encode(text, "rot13").encode()


def become_user(monkeypatch, home):
    for name in [name for name in os.environ if name.startswith("GIT_") or name == "EMAIL"]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(home / ".config"))
    monkeypatch.setenv("GIT_CONFIG_SYSTEM", str(home / "system"))
    return write(home, {".gitconfig": "[user]\nname = Home\nemail = home@example.com\n"})


def my_git(folder, *arguments, check=True, input=None):
    """The user's own git, which obeys all their settings."""
    done = subprocess.run(
        ["git", *map(str, arguments)], cwd=folder, capture_output=True, input=input
    )
    assert not (check and done.returncode), done.stderr
    return done.stdout


def repository(top, files, settings=(), scope="--local"):
    """These files committed, then checked out afresh."""
    my_git(write(top, {}), "init", "-q", "-b", "main", "--template=")
    config = {"--local": top / ".git/config", "--global": Path.home() / ".gitconfig"}
    with open(config.get(scope) or os.environ["GIT_CONFIG_SYSTEM"], "a") as file:
        for key, value in dict(settings).items():
            section, _, name = key.rpartition(".")
            heading = re.sub(r"\.(.*)", r' "\1"', section)
            file.write(f"[{heading}]\n{name} = {json.dumps(str(value), ensure_ascii=False)}\n")
    my_git(write(top, files), "add", ".")
    my_git(top, "-c", "maintenance.auto=false", "commit", "-qm", "First")
    my_git(write(top, {name: None for name in files if not name.startswith(".")}), "checkout", ".")
    return top


def every_object(top):
    """Dangling ones too."""
    return my_git(top, "cat-file", "--batch-all-objects", "--batch")


def subjects(top, branch="fix"):
    return my_git(top, "log", "--format=%s", f"main..{branch}").decode().splitlines()
