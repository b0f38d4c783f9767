"""A folder that goes in again is read only where it changed, and gives what a first time would."""

import os
import re
import shutil
import time
from types import SimpleNamespace

import pytest

from orchestrator.config.paths import home
from orchestrator.errors import LimitError
from orchestrator.guard.files import withholding
from orchestrator.guard.files.tree import FILE, Entry
from orchestrator.store import claims, packs, seen, shelves
from orchestrator.store.packer import LARGE, ends_pack
from orchestrator.workspace.inbound.selection import Selection
from orchestrator.workspace.inbound.source import Source
from orchestrator.workspace.nofollow import Root
from tests.workspace.trees import (
    Link,
    Program,
    checkout,
    configured,
    git,
    opened,
    read,
    scan,
    write,
)

KEY = b"-----BEGIN PRIVATE KEY-----\nabc\n"
END = next(path for n in range(10**4) if ends_pack(path := f"src/z{n}"))
GROUP = {"src/a": b"a" * len(KEY), "src/b": b"b" * len(KEY), END: b"end"}
FILES = GROUP | {"tool": Program(b"#!"), "twin": b"#!", "void": b"", "way": Link("tool")}


@pytest.fixture
def reads(monkeypatch):
    """The files that the last scan opened."""
    found, descriptor, walk = set(), Root.descriptor, Selection.walk

    def noting(root, path):
        found.add(path)
        return descriptor(root, path)

    def walk_then_forget(chosen):
        walk(chosen)
        found.clear()

    monkeypatch.setattr(Root, "descriptor", noting)
    monkeypatch.setattr(Selection, "walk", walk_then_forget)
    return found


@pytest.fixture
def top(tmp_path, monkeypatch):
    """A folder whose files count as settled after a tick of the clock."""
    monkeypatch.setattr(seen, "SETTLED", 0)
    return write(tmp_path / "top", FILES)


def settled_scan(top, **settings):
    time.sleep(0.03)
    return scan(top, **settings)


def notes():
    return list(shelves.shared().glob("*.seen.1"))


def first_time(top, **settings):
    shutil.rmtree(shelves.shared())
    return scan(top, **settings)


def overwrite(path, data):
    """In place, and with its times put back."""
    before = path.stat()
    path.write_bytes(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


async def test_unchanged_files_go_in_unread(top, reads):
    write(top, {"large": os.urandom(LARGE + 1), "medium": os.urandom(200_000)})
    before = settled_scan(top)
    assert reads == before.files.keys() - {"way"}
    assert (scan(top), reads) == (before, set())
    async with opened(top) as box:
        assert (read(box.inside), reads) == (read(top), set())
        git(box.inside, "fsck", "--strict")
        assert git(box.inside, "diff-files") == git(box.inside, "status", "--porcelain") == ""
        assert list((await box.save({"src/a": "new"})).files) == ["src/a"]


def test_an_edit_costs_its_own_group_and_no_large_file(top, reads):
    settled_scan(write(top, {"src/large": bytes(LARGE + 1)}))
    scan(write(top, {"src/a": "new"}))
    assert reads == GROUP.keys()


def replace_by_a_look_alike(top):
    other = shutil.copy2(top / "src/a", top / "other")
    overwrite(other, b"c" * len(KEY))
    other.replace(top / "src/a")


def write_by_another_name(top):
    os.link(top / "src/a", top.with_name("alias"))
    settled_scan(top)
    overwrite(top.with_name("alias"), b"c" * len(KEY))


def trade_names(top):
    for old, new in [("a", "x"), ("b", "a"), ("x", "b")]:
        (top / "src" / old).rename(top / "src" / new)


def link_the_folder(top):
    (top / "src").rename(top.with_name("elsewhere"))
    (top / "src").symlink_to("../elsewhere")


EDITS = {
    "same size and mtime": lambda top: overwrite(top / "src/a", b"c" * len(KEY)),
    "now a key": lambda top: overwrite(top / "src/a", KEY),
    "look-alike": replace_by_a_look_alike,
    "hard link": write_by_another_name,
    "traded names": trade_names,
    "linked folder": link_the_folder,
    "moved folder": lambda top: (top / "src").rename(top / "lib"),
    "now a link": lambda top: write(top, {"src/a": Link("b")}),
    "now a FIFO": lambda top: os.mkfifo(write(top, {"src/a": None}) / "src/a"),
    "link led elsewhere": lambda top: write(top, {"way": Link("twin")}),
    "mode": lambda top: (top / "src/a").chmod(0o755),
    "added": lambda top: write(top, {"src/c": "c"}),
    "deleted": lambda top: write(top, {"src/a": None}),
    "group's end deleted": lambda top: write(top, {END: None}),
    "ignored": lambda top: write(top, {".gitignore": "a\n"}),
}


@pytest.mark.parametrize("edit", EDITS)
def test_no_change_is_missed(top, reads, edit):
    before = settled_scan(top)
    assert (scan(top), reads) == (before, set())
    EDITS[edit](top)
    after = settled_scan(top)
    assert after.commit != before.commit
    assert after == scan(top) == first_time(top)


def test_a_file_that_may_yet_change_within_its_tick_is_read_again(tmp_path, reads, monkeypatch):
    monkeypatch.setattr(seen, "SETTLED", 3600 * 10**9)
    for path in GROUP:
        os.utime(write(tmp_path / "top", {path: "1"}) / path, (0, 0))
    for _ in range(2):
        scan(tmp_path / "top")
        assert reads == GROUP.keys()


def test_only_the_stores_own_file_system_is_believed():
    claim = claims.Claim()
    for device, steady in [(claim.made.st_dev, True), (claim.made.st_dev + 1, False)]:
        assert seen.Seen(claim).is_steady(SimpleNamespace(st_dev=device, st_ctime_ns=0)) is steady


def test_a_folder_that_stands_in_while_files_are_read_is_not_remembered(top, monkeypatch):
    other = write(top.with_name("other"), dict.fromkeys(GROUP, b"c" * len(KEY))) / "src"
    walk = Selection.walk

    def trade():
        aside = (top / "src").rename(top.with_name("aside"))
        other.rename(top / "src")
        aside.rename(other)

    with monkeypatch.context() as meanwhile:
        meanwhile.setattr(Selection, "walk", lambda chosen: (walk(chosen), trade()))
        wrong = settled_scan(top)
    trade()
    assert wrong != scan(top) == first_time(top)


def sent(top, **settings):
    source = Source.scan(top, configured(**settings))
    return b"".join(source.content.locate(name).read_bytes() for name in source.baseline.packs)


def test_a_pack_with_a_file_that_is_now_excluded_is_not_sent(top):
    settled_scan(top)
    assert GROUP["src/a"] in sent(top)
    assert GROUP["src/a"] not in sent(top, exclude=["src/a"])


@pytest.mark.parametrize(
    ("name", "secret"),
    [
        ("src/key", KEY),
        ("src/key", KEY + bytes(LARGE)),
        ("src/.npmrc", b"a=b\n" * (2**14 - 3) + b"_authToken=x"),  # it ends in the second block
        ("src/.npmrc", b"a=b\n" * (2**14 + 1)),
    ],
    ids=["key", "large key", "token", "too long to check"],
)
def test_a_secret_that_was_let_in_once_is_screened_again(top, reads, name, secret):
    let_in = settled_scan(write(top, {name: secret}), include=[name])
    assert (scan(top, include=[name]), reads) == (let_in, set())
    assert secret not in sent(top)
    assert list(scan(top).withheld) == [name]
    assert scan(top, include=[name]) == let_in
    assert scan(top) == first_time(top)


def test_a_stricter_guard_applies_to_files_that_were_read_before(top, monkeypatch):
    assert not settled_scan(write(top, {"src/key": b"PRIVATE KEY\n" + KEY})).withheld
    monkeypatch.setattr(withholding, "_KEY_FILE", re.compile(b""))
    assert list(scan(top).withheld) == ["src/key"]


def test_files_that_were_read_before_count_towards_the_limit(top, monkeypatch):
    size, walk = sum(entry.size for entry in settled_scan(top).files.values()), Selection.walk
    write(top, {"void": b""})
    monkeypatch.setattr(Selection, "walk", lambda it: (walk(it), write(top, {"void": bytes(20)})))
    with pytest.raises(LimitError, match="max_size"):
        scan(top, max_size=size)


def test_what_git_claims_of_a_file_is_not_believed(top):
    settled_scan(checkout(top, {}))
    git(top, "update-index", "--assume-unchanged", "src/a")
    overwrite(top / "src/a", KEY)
    assert git(top, "status", "--porcelain") == ""
    assert list(scan(top).withheld) == ["src/a"]


HARM = {
    "emptied": lambda file: file.write_bytes(b""),
    "halved": lambda file: os.truncate(file, file.stat().st_size // 2),
    "deleted": os.unlink,
}


@pytest.mark.parametrize("harm", HARM)
@pytest.mark.parametrize("suffix", [".seen.1", ".pack", ".idx"])
def test_damage_in_the_store_is_mended_by_reading_again(top, reads, harm, suffix):
    before = settled_scan(top)
    for file in shelves.shared().glob(f"*{suffix}"):
        HARM[harm](file)
    assert scan(top) == before
    for name in before.packs:
        shelves.Content(shelves.shared()).whole(name, thorough=True)
    assert (scan(top), reads) == (before, set())


def test_nor_is_a_note_believed_that_is_altered_or_anothers(top):
    before = settled_scan(top)
    one, other = sorted(notes(), key=lambda note: b"src/a" not in note.read_bytes())
    other.write_bytes(text := one.read_bytes())
    one.write_bytes(text.replace(b"src/a", b"src/c"))
    assert scan(top) == before


def test_a_sweep_keeps_the_packs_of_a_source_that_read_nothing(top, reads):
    settled_scan(top)
    source = Source.scan(top, configured())
    claims.sweep(home() / "runs")
    assert (reads, notes()) == (set(), [])
    assert source.content.read(source.baseline.files["src/a"]) == GROUP["src/a"]


@pytest.mark.parametrize("size", [0, 1, 65_534, 65_535, 65_536, 65_537, 200_000])
def test_the_guard_is_given_the_same_bytes_from_a_pack(tmp_path, size):
    pack, data = packs.Pack(), os.urandom(size)
    oid, offset = pack.add(b"blob", data)
    name = shelves.Shelf(tmp_path).put_pack(*pack.finish())
    files = {"a": Entry(FILE, oid.hex(), size, name, offset)}
    found = shelves.Content(tmp_path).beginnings(files, withholding.ENOUGH)
    assert dict(found) == {"a": data[: withholding.ENOUGH]}
