"""A taken-over sandbox answers in place of our program. The last save must stand."""

import random
import struct
import sys
import time

import anyio
import pytest

from orchestrator.errors import LimitError, SandboxError
from orchestrator.workspace import dialogue
from orchestrator.workspace.changes import Changes
from tests.support.blocks import in_own_task
from tests.workspace.trees import opened, read, write


def record(kind, name=b"", size=0):
    return struct.pack(">cHQ24s", kind, len(name), size, b"") + name


END = record(b".")


def listing(*records):
    return b"".join(records) + END


def content(data, kind=b"f"):
    return record(kind, size=len(data)) + data + b"."


def impersonate(box, reply, then="time.sleep(600)"):
    program = (
        "import itertools, os, struct, time\n"
        f"send = lambda data: os.write(1, data)\nsend({reply!r})\n{then}"
    )
    box.guest.spawn_program = lambda *_: box.guest.spawn([sys.executable, "-ISc", program])


ONE_FILE = listing(record(b"f", b"new"))
FLOOD = "for n in itertools.count(): send(struct.pack('>cHQ24s9s', b'f', 9, 0, b'', b'%09d' % n))"
ATTACKS = {
    "parent": (listing(record(b"d", b"..")), "name"),
    "dot": (listing(record(b"d", b".")), "name"),
    "climbing path": (listing(record(b"f", b"../escape")), "name"),
    "absolute path": (listing(record(b"f", b"/escape")), "name"),
    "empty name": (listing(record(b"f")), "name"),
    "NUL": (listing(record(b"f", b"a\0b")), "name"),
    "long name": (listing(record(b"f", b"a" * 256)), "name"),
    "duplicate": (listing(record(b"f", b"x"), record(b"f", b"x")), "twice"),
    "link and folder": (listing(record(b"f", b"x"), record(b"d", b"x")), "twice"),
    "device listed": (listing(record(b"c", b"x")), "unknown kind"),
    "device sent": (ONE_FILE + record(b"c"), "unknown kind"),
    "unchanged but unknown": (ONE_FILE + record(b"="), "unknown kind"),
    "size bomb": (ONE_FILE + record(b"f", size=2**63), "max_size"),
    "ignore file bomb": (listing(record(b"f", b".gitignore")) + record(b"f", size=2**40), "max_"),
    "long link": (ONE_FILE + record(b"l", size=2**20), "link"),
    "NUL in a link": (ONE_FILE + content(b"a\0", b"l"), "link"),
    "endless listing": (b"", "max_files", FLOOD),
    "cut short": (ONE_FILE + record(b"f", size=9) + b"abc", "ended early", "pass"),
    "cut short, large": (ONE_FILE + record(b"f", size=2**24) + b"abc", "ended early", "pass"),
}


@pytest.fixture
async def box(tmp_path):
    async with in_own_task(opened(write(tmp_path / "host", {"a": "1\n"}), max_files=50)) as box:
        await box.save({"a": "2\n"})
        yield box


@pytest.mark.parametrize("attack", ATTACKS)
async def test_a_forged_reply_is_refused(box, monkeypatch, attack):
    monkeypatch.setattr("orchestrator.guard.files.listing.SPARE_NAMES", 1000)
    reply, complaint, *then = ATTACKS[attack]
    before = read(box.run_folder)
    impersonate(box, reply, *then)
    with pytest.raises((SandboxError, LimitError), match=complaint):
        await box.save()
    assert read(box.run_folder) == before


TOUCHED = {
    "climbing path": (record(b"f", b"../escape") + content(b"3") + END, ["a"]),
    "absolute path": (record(b"f", b"/escape") + content(b"3") + END, None),
    "unknown folder": (record(b"f", b"a/b") + content(b"3") + END, ["a"]),
    "parent": (record(b"f", b"..") + content(b"3") + END, None),
    "size bomb": (record(b"f", b"new") + record(b"f", size=2**20), None),
    "NUL in a link": (record(b"f", b"new") + content(b"a\0", b"l") + END, None),
    "well formed": (record(b"f", b"new") + content(b"3") + END, ["a", "new"]),
}


@pytest.mark.parametrize("attack", TOUCHED)
async def test_a_forged_list_of_touched_paths_adds_nothing_outside_the_tree(box, attack):
    reply, files = TOUCHED[attack]
    asked = "while b'touched' not in os.read(0, 9999): pass"
    impersonate(box, listing(), f"{asked}\nsend({reply!r})\ntime.sleep(600)")
    await box.save()
    # A forgery is dropped, and a new program is asked about everything.
    impersonate(box, listing(record(b"f", b"afresh")) + content(b""))
    assert (await box.save(afresh=False)).files == (files or ["a", "afresh"])


async def test_a_well_formed_reply_is_believed(box):
    impersonate(box, ONE_FILE + content(b"3\n"))
    assert "+3" in (await box.save()).patch


async def test_a_file_cannot_also_be_a_folder(box, tmp_path):
    impersonate(box, listing(record(b"d", b"a")) + listing(record(b"f", b"b")) + content(b"3"))
    (await box.save()).apply()
    assert read(tmp_path / "host") == {"a/b": b"3"}


async def test_endless_nesting_ends(box):
    impersonate(box, b"", f"while True: send({listing(record(b'd', b'x'))!r})")
    assert (await box.save()).files == ["a"]


@pytest.mark.parametrize("then", ["time.sleep(600)", "while send(b'x'): time.sleep(0.05)"])
async def test_a_stall_or_a_drip_runs_out_of_time(box, monkeypatch, then):
    monkeypatch.setattr(dialogue, "PATIENCE", 0.2)
    impersonate(box, ONE_FILE + record(b"f", size=2**20), then)
    with pytest.raises(SandboxError, match="stopped answering"):
        await box.save()
    assert "+2" in Changes.load(box.run_folder).patch


@pytest.mark.parametrize("busy", [0, 0.2], ids=["waiting", "working"])
async def test_a_cancellation_ends_the_thread_and_the_program(box, busy):
    ended = []

    def talk(dialogue):
        time.sleep(busy)
        try:
            dialogue.take(1)
        finally:
            ended.append(time.monotonic())

    program, began = await box.guest.spawn(["sleep", "600"]), time.monotonic()
    with pytest.raises(TimeoutError), anyio.fail_after(0.1):
        await dialogue.talk_to(program, talk)
    assert ended[0] - began < dialogue.PATIENCE / 2
    with anyio.fail_after(30):
        assert await program.wait() == 137


async def test_a_look_needs_none_of_the_threads_that_others_share(box):
    shared = anyio.to_thread.current_default_thread_limiter()
    for borrower in range(int(shared.total_tokens)):
        shared.acquire_on_behalf_of_nowait(borrower)
    with anyio.fail_after(30):
        assert list((await box.keeper.look()).changes) == ["a"]


async def test_after_a_cancelled_save_the_next_one_works(box):
    impersonate(box, ONE_FILE)
    with pytest.raises(TimeoutError), anyio.fail_after(0.1):
        await box.save()
    del box.guest.spawn_program
    assert (await box.save({"b": ""})).files == ["a", "b"]


async def test_costly_ignore_patterns_cannot_outlast_a_cancelled_save(tmp_path):
    async with opened(tmp_path) as box:
        chance, folder = random.Random(1), ""
        for level in range(40):
            folder += "d/"
            write(box.inside, {f"{folder}.gitignore": f"*a{'?' * 40}{level}"})
        write(box.inside, {folder + "".join(chance.choices("ab", k=250)): "" for _ in range(3000)})
        started = time.monotonic()
        with pytest.raises(TimeoutError), anyio.fail_after(1):
            await box.save()
        assert time.monotonic() - started < 15
