"""Finding changes, keeping them, and freeing what no run needs."""

import gc
import hashlib
import mmap
import os
import shutil
import sys

import pytest

from orchestrator.errors import ConfigError, SandboxError
from orchestrator.store import claims, shelves
from orchestrator.workspace.changes import Changes
from orchestrator.workspace.delivery import patch
from orchestrator.workspace.inbound.source import Source
from tests.workspace.trees import Link, Program, changed, configured, git, opened, read, write


def stored(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


async def test_changes_read_plainly_after_the_sandbox_has_gone(tmp_path):
    write(tmp_path, {"calc.py": "broken line\n"})
    async with opened(tmp_path) as box:
        assert (await box.save()).patch == ""
        changes = await box.save({"calc.py": "fixed line\n"})
        assert await box.save() is changes
    for each in (changes, Changes.load(box.run_folder)):
        assert each.files == ["calc.py"]
        assert "+fixed line" in each.patch
        assert each.sha256 == hashlib.sha256(each.patch.encode()).hexdigest()


async def test_an_edit_that_keeps_size_and_mtime_is_found(tmp_path):
    async with opened(write(tmp_path, {"a": "0"})) as box:
        for digit in "123":
            status = (box.inside / "a").stat()
            (box.inside / "a").write_text(digit)
            os.utime(box.inside / "a", ns=(status.st_atime_ns, status.st_mtime_ns))
            assert f"+{digit}" in (await box.save()).patch


async def test_a_thorough_save_finds_writes_through_a_memory_map(tmp_path):
    async with opened(write(tmp_path, {"a": "0"})) as box:
        with (box.inside / "a").open("r+b") as file, mmap.mmap(file.fileno(), 1) as mapped:
            for digit in b"123":
                mapped[0] = digit
                assert f"+{digit:c}" in (await box.save(thorough=True)).patch


async def test_git_inside_neither_hides_changes_nor_comes_back(tmp_path):
    async with opened(write(tmp_path, {"a": "1"})) as box:
        git(write(box.inside, {"a": "2"}), "commit", "-qam", "Work")
        git(box.inside, "config", "core.fsmonitor", "program")
        changes = await box.save({".git/hooks/pre-commit": "x"})
        assert (changes.files, list(changes.held)) == ([*changes.held, "a"], [changes.files[0]])
        shutil.rmtree(box.inside / ".git")
        assert (await box.save()).files == ["a"]


async def test_new_files_follow_the_ignore_files_as_they_are_now(tmp_path):
    write(tmp_path, {".gitignore": "*.o\n", "kept/a": "1"})
    edits = dict.fromkeys(["x.o", "kept/a", "kept/b", "cache/c", "__pycache__/d.pyc", "new"], "2")
    edits |= {".gitignore": "*.o\nkept/\n", "cache/.gitignore": "*\n"}
    assert (await changed(tmp_path, edits)).files == [".gitignore", "kept/a", "new"]
    assert "x.o" in (await changed(tmp_path, edits, include=["*.o"])).files


async def test_special_files_and_endless_paths_do_not_stop_a_save(tmp_path, caplog):
    async with opened(write(tmp_path, {"a": "1"})) as box:
        write(box.inside, {"a": None, "d/" * 120 + "x": "", "b": ""})
        os.mkfifo(box.inside / "a")
        assert (await box.save()).files == ["a", "b"]
    assert "too long" in caplog.text


@pytest.mark.parametrize("call", ["listdir", "open"])
async def test_a_read_error_is_not_taken_for_a_deletion(tmp_path, caplog, call):
    program = (
        "import os, runpy, sys\n"
        f"real = os.{call}\n"
        "def failing(path, *rest):\n"
        "    if os.fsencode(path).startswith(b'src'): raise OSError(12, 'Cannot allocate memory')\n"
        "    return real(path, *rest)\n"
        f"os.{call} = failing\n"
        "runpy.run_module('orchestrator.guest.workspace_scan', run_name='__main__')"
    )
    async with opened(write(tmp_path, {"src/a": "1"})) as box:
        box.guest.spawn_program = lambda _, top: box.guest.spawn(
            [sys.executable, "-c", program, top]
        )
        assert (await box.save({"b": ""}, thorough=True)).files == ["b"]
    assert "cannot be read" in caplog.text


async def test_artifacts_come_back_as_plain_files_beside_the_patch(tmp_path):
    write(tmp_path, {".gitignore": "dist/\n"})
    edits = {"dist/a.whl": Program(b"1"), "dist/b.txt": "", "dist/c.whl": Link("/etc/passwd")}
    async with opened(tmp_path, artifacts=["dist/*.whl"]) as box:
        changes = await box.save(edits)
        assert changes.files == []
        assert changes.artifacts == {"dist/a.whl": box.run_folder / "artifacts/dist/a.whl"}
        assert read(box.run_folder / "artifacts") == {"dist/a.whl": b"1"}
        await box.save({"dist/a.whl": None, "dist/d.whl": "2"})
        assert read(box.run_folder / "artifacts") == {"dist/d.whl": b"2"}


async def test_old_saves_are_dropped_unless_still_in_use(tmp_path):
    async with opened(tmp_path) as box:
        first = await box.save({"a": "first\n"})
        for _ in range(6):
            await box.save({"a": os.urandom(100_000)})
        assert stored(box.run_folder) < 350_000
        assert "+first" in first.patch


async def test_a_resumed_run_is_measured_from_the_original_baseline(tmp_path):
    before = {"a": b"1\n", "gone/b": b"", "c": b""}
    async with opened(write(tmp_path, before)) as first:
        await first.save({"a": "2\n", "gone/b": None, "new/d": Program(b""), "l": Link("a")})
    write(tmp_path, {"c": "the user has moved on"})
    async with opened(Source.saved(first.run_folder, configured())) as second:
        assert read(second.inside) == read(first.inside)
        assert git(second.inside, "status", "-s") == " M a\n D gone/b\n?? l\n?? new/\n"
        shutil.rmtree(first.run_folder)
        claims.sweep(first.run_folder.parent)
        changes = await second.save({"e": ""})
    assert changes.files == ["a", "e", "gone/b", "l", "new/d"]
    assert "-1\n+2\n" in changes.patch


async def test_a_run_without_a_workspace_can_be_resumed_and_applied_somewhere(tmp_path):
    async with opened(None) as first:
        assert not os.listdir(first.inside)
        with pytest.raises(ConfigError, match="first save"):
            Source.saved(first.run_folder, configured())
        await first.save({"sub/a": "1"})
    async with opened(Source.saved(first.run_folder, configured())) as second:
        changes = await second.save()
    with pytest.raises(ConfigError, match="--to"):
        changes.apply()
    changes.apply(to=tmp_path)
    assert read(tmp_path) == {"sub/a": b"1"}


async def test_ten_runs_share_one_copy_even_as_the_project_changes(tmp_path, state_folder):
    write(tmp_path, {f"file-{n}": os.urandom(1500) for n in range(4000)})
    size = stored(tmp_path)
    sources = [Source.scan(tmp_path, configured()) for _ in range(10)]
    once = stored(shelves.shared())
    assert once < 1.3 * size
    sources.append(Source.scan(write(tmp_path, {"file-7": "edited"}), configured()))
    assert stored(shelves.shared()) - once < size / 2


async def test_a_sweep_spares_runs_and_sandboxes_that_have_no_run_yet(tmp_path):
    async with opened(write(tmp_path / "one", {"a": "saved\n"})) as finished:
        await finished.save({"a": "x\n"})
    runs = finished.run_folder.parent
    async with opened(write(tmp_path / "two", {"a": "pooled\n"})) as pooled:
        assert claims.sweep(runs) == 0
        assert "-pooled" in (await pooled.save({"a": "x\n"})).patch
    assert "-saved" in Changes.load(finished.run_folder).patch

    shutil.rmtree(finished.run_folder)
    gc.collect()
    assert claims.sweep(runs) > 0
    assert "-pooled" in Changes.load(pooled.run_folder).patch
    shutil.rmtree(pooled.run_folder)
    (shelves.shared() / "dead.claim").write_text(
        "\n".join(p.stem for p in shelves.shared().iterdir())
    )
    claims.sweep(runs)
    assert os.listdir(shelves.shared()) == ["lock"]


async def test_damaged_content_is_never_applied(tmp_path):
    async with opened(tmp_path) as box:
        changes = await box.save({"a": "content"})
    [pack] = box.run_folder.rglob("*.pack")
    pack.write_bytes(pack.read_bytes().replace(b"content", b"damaged"))
    with pytest.raises(SandboxError, match="damaged"):
        changes.apply()
    assert not os.listdir(tmp_path)


async def test_a_slow_comparison_gives_way_to_a_binary_patch(tmp_path, monkeypatch):
    lines = [f"line {number}" for number in range(20_000)]
    write(tmp_path, {"a": "x\n"})
    async with opened(tmp_path) as box:
        changes = await box.save({"a": "\n".join(lines), "small": "text\n"})
    assert "+line 7\n" in Changes.load(box.run_folder).patch
    monkeypatch.setattr(patch, "SECONDS", -1)
    assert "GIT binary patch" in changes.patch
    assert "+text" in changes.patch
    git(tmp_path, "apply", input=changes.patch.encode())
    assert (tmp_path / "a").read_text() == "\n".join(lines)
