"""The manual's examples work, its links lead somewhere, and its reference is current."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import claude_agent_sdk
import click
import pytest

import orchestrator
from orchestrator import SandboxConfig, testing
from orchestrator.cli import main
from scripts import write_reference
from tests.support.agents import bash
from tests.support.forges import GitHub
from tests.support.terminals import User

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
# These need a project of their own: see test_jobs.py, and scripts/follow_tutorial.py.
FOLLOWED = [ROOT / f"docs/{name}.md" for name in "tutorial project database cloud service".split()]  # noqa: SIM905
# These change the machine or need a registry, so their arguments are checked but they are not run.
SET_UP = re.compile(r"orchestrator (engine|image) ")


def blocks(page, *languages):
    return re.findall(rf"(?ms)^```(?:{'|'.join(languages)})\n(.*?)^```", page.read_text())


def commands(page):
    text = "".join(blocks(page, "sh", "console")).replace("\\\n", " ")
    return re.findall(r"(?m)^(?:\$ )?(orchestrator .*)", text)


def name_of(page):
    return str(page.relative_to(ROOT))


def each(find, but=()):
    found = [(page, find(page)) for page in PAGES if page not in but]
    return [pytest.param(page, id=name_of(page)) for page, things in found if things]


@pytest.fixture
def project(script, tmp_path, monkeypatch):
    """A current folder with what the examples name."""
    script(bash("sed -i 's/1000/100/' prices.py; echo more >> notes.txt"), "Done", "Done again")
    folder = tmp_path / "project"
    shutil.copytree(ROOT / "examples/demo/repo", folder / "repo")
    (folder / "tasks.jsonl").write_text(
        "".join(blocks(ROOT / "docs/reference/scaling.md", "jsonl"))
    )
    monkeypatch.chdir(folder)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    return folder


@pytest.fixture
def forge(project, tmp_path, monkeypatch):
    """With the same project on it."""
    with GitHub(tmp_path / "forge") as server:
        server.commit("main", {file.name: file.read_text() for file in project.glob("repo/*.py")})
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        yield server


def run(*command):
    done = subprocess.run(command, input="", capture_output=True, text=True)
    assert done.returncode == 0, f"{command[-1]}\n{done.stdout}{done.stderr}"
    return done.stdout


@pytest.mark.parametrize("page", each(lambda page: blocks(page, "toml", "json")))
def test_settings_and_data(page, tmp_path):
    for block in blocks(page, "toml"):
        (tmp_path / "config.toml").write_text(block)
        assert SandboxConfig.load(tmp_path / "config.toml").model_fields_set
    for block in blocks(page, "json"):
        assert json.loads(block)


@pytest.mark.engine
@pytest.mark.parametrize("page", each(lambda page: blocks(page, "python"), but=FOLLOWED))
def test_programs(page, project):
    for block in blocks(page, "python"):
        (project / "test_it.py").write_text(block)
        assert run(
            sys.executable, *(["-m", "pytest"] if "def test_" in block else []), "test_it.py"
        )


@pytest.mark.engine
@pytest.mark.parametrize("page", each(commands, but=FOLLOWED))
def test_commands(page, project, state_folder, forge):
    (project / "config.toml").write_text("".join(blocks(page, "toml")[:1]))
    for line in commands(page):
        line = line.replace("https://git.example.com/acme/app.git", forge.url)
        if SET_UP.match(line):
            _, group, name, *arguments = shlex.split(line, comments=True)
            main.get_command(click.Context(main), group).commands[name].make_context(
                name, arguments
            )
            continue
        if line.startswith("orchestrator claude "):
            arguments = shlex.split(line.replace("--publish ", "--publish 0:"))[1:]
            own = {"CLAUDE_CONFIG_DIR": str(project / "claude")}
            with User(*arguments, env=os.environ | own) as user:
                user.see("shift+tab")
                user.enter("Fix it")
                user.see("● Done")
                user.enter("/exit")
                assert user.wait() == 0
            continue
        if re.search(r"\b[0-9a-f]{16}\b", line):  # a copy of some run's folder
            run_id = json.loads(run("orchestrator", "exec", "--json", "true"))["run_id"]
            shutil.copytree(state_folder / "runs" / run_id, run_id)
            line = re.sub(r"\b[0-9a-f]{16}\b", run_id, line)
        run("sh", "-c", line)


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"(?m)^#+ (.*)", re.sub(r"(?ms)^```.*?^```", "", page.read_text()))
    return [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / (path or page.name)
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links(page):
    links = re.findall(r"\]\((?!https?:)([^)]+)", page.read_text())
    assert [link for link in links if not leads_somewhere(page, link)] == []


def test_every_page_is_linked_from_another():
    linked = {
        (page.parent / link).resolve()
        for page in PAGES
        for link in re.findall(r"\]\(([^)#]+\.md)", page.read_text())
    }
    assert {*PAGES} - linked <= {ROOT / "README.md"}


def test_the_reading_order_has_every_guard():
    order = (ROOT / "docs/security.md").read_text().partition("## Reading the code")[2]
    guards = [str(file.relative_to(ROOT)) for file in ROOT.glob("orchestrator/guard/**/[!_]*.py")]
    assert guards
    assert [guard for guard in guards if guard not in order] == []


def test_the_types_that_users_are_given_can_be_imported():
    given = re.findall(
        r"(?m)(?:\) -> |\) as |^- `\w+: )([^`]*)`", (ROOT / "docs/api.md").read_text()
    )
    source = "".join(file.read_text() for file in ROOT.glob("orchestrator/**/*.py"))
    ours = {*re.findall(r"(?m)^class (\w+)", source)} & {*re.findall(r"\w+", " ".join(given))}
    assert {"Isolation", "TaskResult"} < ours
    assert ours - {*orchestrator.__all__, *testing.__all__, *claude_agent_sdk.__all__} == set()


def test_the_reference_is_current():
    stale = [p.name for p, text in write_reference.pages().items() if p.read_text() != text]
    assert stale == [], "Run `make docs`."
