"""A look at what was touched finds the same as a look at everything, and asks about less."""

import os
import random
import shutil
import sys
from contextlib import suppress

import pytest

from orchestrator.guard.files import listing
from orchestrator.workspace.changes import Changes
from orchestrator.workspace.outbound import keeping, scanner
from tests.workspace.trees import Link, git, no_secrets, opened, write

NAMES = ["a", "b", "c", "d.log"]
PROJECT = {"a/a": "1", "a/b/c": "1", "b": "1", "c/d.log": "1", ".gitignore": "c/\n"}


def meddle(chance, top, outside):
    def path():
        return top.joinpath(*chance.choices(NAMES, k=chance.randint(1, 3)))

    one, text = path(), str(chance.random())
    actions = [
        lambda: write(one.parent, {one.name: text}),
        lambda: write(one.parent, {one.name: text}),
        lambda: write(one.parent, {one.name: None}),
        lambda: write(one.parent, {one.name: Link("nowhere")}),
        lambda: write(one.parent, {".gitignore": chance.choice(["*.log", "a/", "!c/", "", None])}),
        lambda: one.write_text(text),
        lambda: one.chmod(chance.choice([0o755, 0o744 if one.is_dir() else 0o644])),
        lambda: one.rename(path()),
        lambda: one.rename(outside / text),
        lambda: chance.choice(sorted(outside.iterdir())).rename(one),
        lambda: os.link(one, path()),
        lambda: one.mkdir(parents=True),
        lambda: shutil.rmtree(one),
    ]
    with suppress(OSError, IndexError):
        chance.choice(actions)()


def seen(picture):
    changes = {path: new and (new.mode, new.oid) for path, (_, new) in picture.changes.items()}
    return changes, {path: entry.oid for path, entry in picture.artifacts.items()}


@pytest.mark.parametrize("seed", range(6))
async def test_any_series_of_changes_is_followed(tmp_path, seed):
    chance, outside = random.Random(seed), write(tmp_path / "outside", {})
    settings = {"artifacts": ["**/*.log"]} if seed % 2 else {}
    async with opened(write(tmp_path / "host", PROJECT), **settings) as box:
        witness = box.space.keeper(write(tmp_path / "witness", {}), no_secrets)
        for _ in range(25):
            for _ in range(chance.randint(1, 6)):
                meddle(chance, box.inside, outside)
            assert seen(await box.keeper.look()) == seen(await witness.look(thorough=True))


@pytest.fixture
def asked(monkeypatch):
    """How many names each listing was about, or None for a whole folder."""
    questions, real = [], scanner.Scanner.list

    def list_(self, folders):
        questions.extend(len(each.signatures) if each.only else None for each in folders.values())
        return real(self, folders)

    monkeypatch.setattr(scanner.Scanner, "list", list_)
    return questions


async def test_a_look_asks_only_about_what_was_touched(tmp_path, asked):
    files = {f"{n % 10}/{n}": "" for n in range(200)} | {".gitignore": "build/\n"}
    async with opened(write(tmp_path, files)) as box:
        await box.save({"build/x": ""})
        asked.clear()
        assert (await box.save({"build/y": ""}, afresh=False)).files == []
        assert (await box.save({"3/13": "edited"}, afresh=False)).files == ["3/13"]
        assert asked == [1]


@pytest.mark.parametrize("trouble", ["killed", "too many events", "no inotify"])
async def test_without_good_notes_it_looks_at_everything(tmp_path, monkeypatch, trouble):
    async with opened(write(tmp_path, {"a/b": "1"})) as box:
        if trouble == "no inotify":
            program = (
                "import runpy, sys; sys.modules['ctypes'] = None\n"
                "runpy.run_module('orchestrator.guest.workspace_scan', run_name='__main__')"
            )
            box.guest.spawn_program = lambda _, top: box.guest.spawn(
                [sys.executable, "-c", program, top]
            )
        spawn, programs = box.guest.spawn_program, []

        async def spawn_and_note(*arguments):
            programs.append(await spawn(*arguments))
            return programs[-1]

        box.guest.spawn_program = spawn_and_note
        await box.save()
        if trouble == "killed":
            programs[0].kill()
        if trouble == "too many events":
            monkeypatch.setattr(listing, "MAX_TOUCHED", 2)
        edits = dict.fromkeys(["a/b", "a/c", "d", "e"], "2")
        assert (await box.save(edits, afresh=False)).files == list(edits)


async def test_packs_that_are_mostly_out_of_date_are_replaced(tmp_path, monkeypatch):
    monkeypatch.setattr(keeping, "SPARE_BYTES", 0)
    async with opened(tmp_path) as box:
        for number in range(20):
            await box.save({"big": os.urandom(100_000), f"small-{number}": "x\n"}, afresh=False)
        assert sum(pack.stat().st_size for pack in box.run_folder.rglob("*.pack")) < 450_000
        assert (await box.save()).patch.count("\n+x\n") == 20


async def test_a_stash_is_reported_for_as_long_as_it_is_there(tmp_path):
    async with opened(write(tmp_path, {"a": "1"})) as box:
        await box.save({"a": "2"})
        git(box.inside, "stash")
        changes = await box.save(afresh=False)
        assert (changes.files, list(changes.left_out)) == ([], [".git/refs/stash"])
        git(box.inside, "stash", "pop")
        changes = await box.save(afresh=False)
        assert (changes.files, changes.left_out) == (["a"], {})


async def test_another_process_can_still_read_a_save_that_was_just_replaced(tmp_path):
    async with opened(tmp_path) as box:
        await box.save({"a": "first\n"})
        read_earlier = Changes.load(box.run_folder)
        for text in "234":
            write(box.inside, {"a": text})
            await box.keeper.keep(await box.keeper.look())
        assert "+first" in read_earlier.patch
