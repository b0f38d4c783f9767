"""The user's own instructions and skills go in when asked for, and nothing else of theirs does."""

import json

import pytest
from claude_agent_sdk import ClaudeAgentOptions

from orchestrator import Sandbox, SandboxConfig, SandboxPool
from orchestrator.agent.options.fields import command_for
from orchestrator.agent.options.variables import SandboxWarning
from orchestrator.testing import ToolUse
from tests.support.agents import ask, bypassing
from tests.support.projects import write

ON = SandboxConfig(user_settings=True)


def skill(name):
    return f"---\nname: {name}\ndescription: The {name} skill\n---\nBody of {name}.\n"


@pytest.fixture
def home(tmp_path, monkeypatch):
    """As people keep it: part in place, part linked from a folder of dotfiles."""
    files = {
        "dotfiles/instructions.md": "Answer in haiku.",
        "dotfiles/linked/SKILL.md": skill("linked"),
        "dotfiles/commands/ship.md": "Ship the $ARGUMENTS now",
        "dotfiles/commands/customers.csv": "PRIVATE",
        "dotfiles/rules/style.md": "Use tabs.",
        "dotfiles/rules/data.txt": "PRIVATE",
        "dotfiles/plain/SKILL.md": skill("plain"),
        ".claude/rules/.keep": "",
        ".claude/skills/plain/.keep": "",
        "dotfiles/plain/run.sh": "echo helper",
        "dotfiles/plain/.env": "PRIVATE",
        ".claude/agents/critic.md": skill("critic"),
        ".claude/.credentials.json": "PRIVATE",
        ".claude/settings.json": '{"env": {"A": "PRIVATE"}}',
        ".claude/history.jsonl": "PRIVATE",
        "elsewhere/other/memory/MEMORY.md": "PRIVATE",
        ".claude.json": "PRIVATE",
        "diary/notes.txt": "PRIVATE",
        "diary/notes.md": "PRIVATE",
    }
    write(tmp_path, files)
    (tmp_path / "dotfiles/plain/run.sh").chmod(0o755)
    for link, target in {
        "CLAUDE.md": "dotfiles/instructions.md",
        "commands": "dotfiles/commands",
        "rules/team": "dotfiles/rules",
        "skills/plain/SKILL.md": "dotfiles/plain/SKILL.md",
        "agents/home": ".",
        "agents/again": ".claude/agents",
        "projects": "elsewhere",
        "skills/linked": "dotfiles/linked",
        "skills/diary": "diary",
        "../dotfiles/plain/notes.md": "diary/notes.md",
        "agents/notes.md": "diary/notes.txt",
        "agents/memory.md": ".claude/projects/other/memory/MEMORY.md",
        "agents/gone.md": "nowhere.md",
    }.items():
        (tmp_path / ".claude" / link).symlink_to(tmp_path / target)
    monkeypatch.setenv("CLAUDE_CONFIG_DIR", str(tmp_path / ".claude"))
    return tmp_path


@pytest.mark.engine
async def test_they_take_effect_and_nothing_private_is_inside(home, script, caplog):
    model = script(ToolUse("Skill", {"skill": "linked"}), "Done")
    async with Sandbox(ON) as box:
        await ask(
            box, "/ship cargo", bypassing(system_prompt={"type": "preset", "preset": "claude_code"})
        )
        inside = await box.exec(
            ["sh", "-c", "grep -Rs PRIVAT[E] ~ /tmp; ~/.claude/skills/*/run.sh"]
        )
    assert inside.stdout == "helper\n"
    told = json.dumps(model.requests[-1].body)
    for words in ("in haiku", "Use tabs", "The plain skill", "The critic", "Ship the cargo now"):
        assert words in told
    assert "Body of linked" in told
    assert "agents/memory.md (it leads to Claude Code's own data)" in caplog.text


@pytest.mark.engine
async def test_an_agent_that_was_started_ahead_has_them_too(home, script):
    model = script("Done")
    async with SandboxPool(ON, bypassing(), size=1) as pool:
        await pool.ready()
        async with pool.acquire() as box:
            await ask(box)
    assert "in haiku" in json.dumps(model.requests[-1].body)


@pytest.mark.engine
def test_the_flag_is_needed_and_a_resumed_run_keeps_it(home, script, cli):
    model = script("One", "Two", "Three")
    for arguments, brought in [
        (["run", "Go"], False),
        (["run", "Go", "--user-settings"], True),
        (["resume", "last", "Go"], True),
        (["resume", "last", "Go", "--no-user-settings"], False),
    ]:
        check = ["--check", f"test {'' if brought else '!'} -e ~/.claude/CLAUDE.md"]
        assert cli(*arguments, *check).returncode == 0
    assert ["in haiku" in json.dumps(each.body) for each in model.requests[:2]] == [False, True]


def test_the_sdks_option_alone_reads_nothing_and_names_the_setting(home):
    options = ClaudeAgentOptions(setting_sources=["user"])
    with pytest.warns(SandboxWarning, match="user_settings = true"):
        assert command_for(options, None, SandboxConfig()).user_files == {}
    assert "CLAUDE.md" in command_for(options, None, ON).user_files
    assert command_for(ClaudeAgentOptions(setting_sources=["project"]), None, ON).user_files == {}


def test_a_linked_folder_cannot_bring_claude_codes_own_data(home):
    (home / ".claude/commands").unlink()
    (home / ".claude/commands").symlink_to(home / ".claude/projects")
    assert sorted(command_for(ClaudeAgentOptions(), None, ON).user_files) == [
        *("CLAUDE.md", "agents/critic.md", "rules/team/style.md", "skills/linked"),
        "skills/plain",
    ]


def test_a_link_in_the_workspace_does_not_choose_what_is_read(home):
    (home / "dotfiles/commands/peek.md").symlink_to(home / "diary/notes.md")
    for workspace, followed in [(home / "dotfiles", False), (None, True)]:
        found = command_for(ClaudeAgentOptions(), workspace, ON).user_files
        assert ("commands/peek.md" in found, "commands/ship.md" in found) == (followed, True)


def test_with_none_to_bring_it_says_so(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("CLAUDE_CONFIG_DIR", str(tmp_path / "absent"))
    assert command_for(ClaudeAgentOptions(), None, ON).user_files == {}
    assert "has no CLAUDE.md, skill, agent or command" in caplog.text
