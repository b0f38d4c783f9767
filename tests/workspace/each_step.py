"""An apply with every kind of change, killed at each of its steps.

That takes hundreds of forks, and a fork costs by the size of its process. So they are made by this
module as a program, which loads far less than pytest has.
"""

import errno
import functools
import itertools
import json
import os
import shutil
import sys
import traceback
from pathlib import Path
from unittest.mock import Mock

import pytest

from orchestrator.config.paths import home, runs_folder
from orchestrator.errors import SandboxError
from orchestrator.workspace.delivery import journal, recovery, swap, versions
from tests.workspace.interruptions import killed, nth, watched
from tests.workspace.saved import edited
from tests.workspace.trees import Link, Program, write

TEXT = "".join(f"{number}\n" for number in range(1, 10)).encode()
# Every kind of change: an edit that is merged, a mode, a deletion, and each kind to each other.
BASE = {"a": TEXT, "file": b"f", "folder/x/y": b"y", "gone/z": b"z", "link": Link("a"), "t": b"t"}
OLD = BASE | {"a": TEXT.replace(b"9", b"uncommitted")}
THEIRS = {"a": TEXT.replace(b"1", b"one"), "file/x": b"x", "folder": Link("a"), "link": b"l"}
THEIRS |= {"new/n": b"n", "t": Program(b"t")}
NEW = THEIRS | {"a": OLD["a"].replace(b"1", b"one")}


def never_applied(run_folder):
    for file in run_folder.glob("workspace/applied.*"):
        file.unlink()


def look(folder, above=""):
    """As `read`, with folders too and each with its mode. It is called thousands of times."""
    found = {}
    for entry in list(os.scandir(folder)):
        path, mode, value = above + entry.name, entry.stat(follow_symlinks=False).st_mode, None
        if entry.is_symlink():
            value = Link(os.readlink(entry))
        elif entry.is_file():
            with open(entry, "rb", buffering=0) as file:
                value = Program(file.read()) if mode & 0o100 else file.read()
        elif not path.startswith(journal.STAGING_PREFIX):
            found |= look(entry, f"{path}/")
        found[path] = (mode, value)
    return found


def files_in(seen):
    return {path: value for path, (_, value) in seen.items() if value is not None}


class Case:
    def __init__(self, folder, patch, system):
        self.top, self._run_folder = write(folder / "top", BASE), runs_folder() / "run"
        self._before, self._is_old = None, False
        patch.setattr(os, "fsync", lambda _: None)  # only a power cut can tell
        edits = dict.fromkeys(["file", "folder", "gone"]) | THEIRS
        self.changes = edited(self.top, edits, self._run_folder)
        # Merged once, here: git's scratch folder would add steps that are not about the tree.
        patch.setattr(versions, "merge_lines", functools.cache(versions.merge_lines))
        self.changes.apply(to=write(self.top, OLD))
        self._unguarded = []  # the paths that this file system may leave empty for a moment
        if system != "linux":
            patch.setattr(swap, "renameat2", None)
            self._unguarded += ["file", "folder"]
        if system == "no hard links":
            patch.setattr(os, "link", Mock(side_effect=OSError(errno.EPERM, "Not permitted")))
            self._unguarded += ["a", "link", "t"]

    def reset(self):
        if not self._is_old:
            shutil.rmtree(self.top)
            write(self.top, OLD)
            (self.top / "folder/empty").mkdir()
            never_applied(self._run_folder)
        self._before, self._is_old = self._before or look(self.top), False

    def files(self):
        return files_in(look(self.top))

    def assert_each_is_old_or_new(self):
        """Returns whether there are some of each."""
        now = files_in(seen := look(self.top))
        for path in {*OLD, *NEW, *now}.difference(self._unguarded):
            assert now.get(path) in (OLD.get(path), NEW.get(path)), path
        assert seen.keys() >= {"file", "folder"}.difference(self._unguarded)
        return now not in (OLD, NEW)

    def assert_whole(self):
        """Returns whether it is new."""
        assert not list(home().glob("applying/*"))
        if not self.changes.applied:
            assert look(self.top) == self._before
            self._is_old = True
            return False
        assert self.files() == NEW
        assert sorted(os.listdir(self.top)) == ["a", "file", "folder", "link", "new", "t"]
        (self._run_folder / "workspace/applied.json").unlink()  # and that loss would be seen
        with pytest.raises(SandboxError, match="is missing"):
            self.changes.apply()
        return True


def kill_the_apply(case, sign):
    outcomes, mixed = [], 0
    for step in itertools.count():
        case.reset()
        if not killed(case.changes.apply, nth(step), sign):
            break
        mixed += case.assert_each_is_old_or_new()
        recovery.recover()
        outcomes.append(case.assert_whole())
    assert case.assert_whole()
    assert mixed > 5 and outcomes == sorted(outcomes) and set(outcomes) == {False, True}


def kill_the_recovery(case):
    def stop_just_short():
        """No step is taken from the last one on. It leaves what a kill would, without a fork."""
        stopped = []

        def stop(name, arguments):
            if stopped or (name == "replace" and str(arguments[1]).endswith(".done")):
                stopped.append(name)
                raise SystemExit

        with watched(stop), pytest.raises(SystemExit):
            case.changes.apply()
        assert [file.suffix for file in journal.pending()] == [".moving"]

    for step in itertools.count():
        case.reset()
        stop_just_short()
        if not killed(recovery.recover, nth(step)):
            break
        case.assert_each_is_old_or_new()
        recovery.recover()
        assert not case.assert_whole()
    assert step > 20


def serve():
    """Each line names a check. The answer is how it failed, if it did."""
    for line in sys.stdin:
        state, folder, system, name, *arguments = json.loads(line)
        os.environ.update(ORCHESTRATOR_HOME=state, XDG_CONFIG_HOME=f"{state}/config")
        failure = None
        try:
            with pytest.MonkeyPatch.context() as patch:
                globals()[name](Case(Path(folder), patch, system), *arguments)
        except (Exception, pytest.fail.Exception):
            failure = traceback.format_exc()
        print(json.dumps(failure), flush=True)


if __name__ == "__main__":
    serve()
