"""Past `max_files` or `max_size`, what fits is kept and the rest is named."""

import sys

import pytest

from orchestrator.guard.files import listing
from orchestrator.workspace.inbound.source import Source
from tests.workspace.trees import configured, opened, write

JUNK = {f"node_modules/{n % 7}/{n}.js": "" for n in range(200)}
WORK = {"src/app.py": "edited\n", "src/deep/er/new.py": "new\n", "old.py": None}
PROJECT = {"src/app.py": "first\n", "old.py": ""}


@pytest.mark.parametrize("afresh", [True, False])
@pytest.mark.parametrize(
    "junk", [JUNK, {f"{n}.tmp": "" for n in range(200)}], ids=["folder", "top"]
)
async def test_a_flood_of_files_does_not_crowd_out_the_work(tmp_path, afresh, junk):
    async with opened(write(tmp_path, PROJECT), max_files=10) as box:
        await box.save()
        await box.save(junk, afresh=afresh)
        changes = await box.save(WORK, afresh=afresh)
        assert set(WORK) < set(changes.files)
        assert len(changes.files) == 11  # a deletion takes no room
        where = "node_modules/" if junk is JUNK else "./"
        assert changes.left_out == {where: "192 files past workspace.max_files"}

        changes = await box.save(dict.fromkeys(list(junk)[3:]), afresh=afresh)
        assert (changes.files, changes.left_out) == (sorted([*WORK, *list(junk)[:3]]), {})


async def test_edits_are_kept_when_there_are_too_many_names_to_list(tmp_path, monkeypatch):
    monkeypatch.setattr(listing, "SPARE_NAMES", 20)
    async with opened(write(tmp_path, PROJECT), max_files=10) as box:
        await box.save({"early.py": "1"})
        changes = await box.save(JUNK | WORK | {"early.py": "2"}, afresh=False)
        assert changes.files == ["early.py", "old.py", "src/app.py"]
        assert "+edited" in changes.patch
        assert "+2" in changes.patch
        assert list(changes.left_out) == ["new files"]
        changes = await box.save({"node_modules": None}, afresh=False)
        assert (changes.files, changes.left_out) == (sorted([*WORK, "early.py"]), {})


async def test_edits_go_before_new_files_and_small_before_large(tmp_path):
    async with opened(write(tmp_path, {"a": "", "b": ""}), max_size=1000) as box:
        await box.save({"early": b"1" * 600})
        changes = await box.save({"a": b"2" * 600, "b": b"3" * 2000, "small": "4"})
    assert changes.files == ["a", "small"]
    assert changes.left_out == dict.fromkeys(["b", "early"], "past workspace.max_size")


async def test_an_edit_that_no_longer_fits_keeps_its_last_version(tmp_path):
    async with opened(write(tmp_path, {"a": ""}), max_size=1000) as box:
        await box.save({"a": "fits\n"})
        assert "+fits" in (await box.save({"a": b"1" * 2000}, thorough=True)).patch


async def test_a_workspace_at_its_limits_can_be_edited_throughout(tmp_path):
    files = dict.fromkeys("ab", b"1" * 500)
    async with opened(write(tmp_path, files), max_size=1000, max_files=2) as box:
        for digit in (b"2", b"3"):
            changes = await box.save(dict.fromkeys(files, digit * 500), thorough=True)
            assert (changes.files, changes.left_out) == (["a", "b"], {})


async def test_a_flood_that_fills_the_limit_exactly_does_not_cost_the_edit(tmp_path):
    flood = {f"out/{number}": "1" for number in range(300)} | {".gitignore": "*.log\n" * 10}
    async with opened(write(tmp_path, {"a": ""}), max_size=200) as box:
        assert "+edit" in (await box.save(flood | {"a": "edit\n"}, thorough=True)).patch


async def test_folders_that_cannot_be_read_do_not_pile_up(tmp_path, monkeypatch):
    monkeypatch.setattr(listing, "SPARE_NAMES", 50)
    async with opened(tmp_path, max_files=1) as box:
        unreadable(box, b"shut")
        for number in range(5):
            for inner in range(20):
                (box.inside / f"{number}-dir/{inner}").mkdir(parents=True)
            await box.keeper.look()
            write(box.inside, {f"{number}-dir": None, f"{number}-dir/shut": ""})
            assert len((await box.keeper.look()).folders) <= 53


@pytest.mark.parametrize("path", ["src/app.py", "src/new.py"])
@pytest.mark.parametrize("whole_folder", [False, True])
async def test_an_inherited_edit_that_cannot_be_read_stands(tmp_path, path, whole_folder):
    async with opened(write(tmp_path, PROJECT)) as first:
        await first.save({path: "edited\n"})
    async with opened(Source.saved(first.run_folder, configured())) as second:
        write(second.inside, {"src/shut": ""} if whole_folder else {path: "shut"})
        unreadable(second, b"shut")
        changes = await second.save()
    assert (changes.files, "+edited" in changes.patch) == ([path], True)
    assert list(changes.left_out) == ["src" if whole_folder else path]


def unreadable(box, mark):
    """Root reads anything. So: a file that holds `mark`, and a folder with that name in it."""
    program = f"""
import os, runpy
listdir, open_ = os.listdir, os.open
def refuse(): raise PermissionError(13, "Permission denied")
os.listdir = lambda path: refuse() if {mark} in listdir(path) else listdir(path)
os.open = lambda path, *rest: refuse() if open(path, "rb").read() == {mark} else open_(path, *rest)
runpy.run_module("orchestrator.guest.workspace_scan", run_name="__main__")
"""
    box.guest.spawn_program = lambda _, top: box.guest.spawn([sys.executable, "-c", program, top])
