"""Fails when the Agent SDK changes something that this package leans on."""

import dataclasses
import inspect
import re
import subprocess
import typing
from pathlib import Path

import claude_agent_sdk
import pytest
from claude_agent_sdk import ClaudeAgentOptions, ClaudeSDKClient, InMemorySessionStore, Transport
from claude_agent_sdk._internal import message_parser, query
from claude_agent_sdk._internal.session_store import file_path_to_session_key
from claude_agent_sdk._internal.transport.subprocess_cli import SubprocessCLITransport
from claude_agent_sdk.types import HookEvent, HookMatcher, PermissionMode

import orchestrator
from orchestrator.agent import sdk
from orchestrator.agent.options import fields as options
from orchestrator.guard.gate import flags, protocol


def test_every_option_has_one_stated_fate():
    fates = [*options.UNCHANGED, *options.TRANSLATED, *options.REFUSED]
    assert sorted(fates) == sorted(field.name for field in dataclasses.fields(ClaudeAgentOptions))


def test_the_arguments_are_the_ones_we_translate():
    async def can_use_tool(*_): ...

    given = ClaudeAgentOptions(
        system_prompt={"type": "file", "path": "p"},
        allowed_tools=["A", "B(c d)"],
        disallowed_tools=["C"],
        can_use_tool=can_use_tool,
        permission_mode="plan",
        resume="r",
        settings="s.json",
        add_dirs=["d"],
        mcp_servers="m.json",
        session_store=InMemorySessionStore(),
        setting_sources=["user"],
        plugins=[{"type": "local", "path": "q"}],
    )
    assert " ".join(sdk.arguments(given)) == (
        "--output-format stream-json --verbose --system-prompt-file=p --allowedTools=A,B(c d) "
        "--disallowedTools=C --permission-prompt-tool=stdio --permission-mode=plan --resume=r "
        "--settings s.json --add-dir=d --mcp-config m.json --session-mirror "
        "--setting-sources=user --plugin-dir=q --input-format stream-json"
    )


def test_the_sdk_has_no_flag_that_the_table_lacks():
    source = inspect.getsource(SubprocessCLITransport._build_command)
    found = set(re.findall(r'"(--\w[\w-]*)["=]', re.sub("# .*", "", source)))
    assert {"--add-dir", "--verbose"} <= found <= {*flags.USES, *flags.REFUSED}


def test_the_binary_has_no_flag_that_the_table_lacks(tmp_path):
    binary = Path(claude_agent_sdk.__file__).parent / "_bundled" / "claude"
    shown = subprocess.check_output([binary, "--help"], env={"HOME": tmp_path}, text=True)
    spellings = re.findall(r"^  (-[\w-]+(?:, -[\w-]+)*)", shown, re.MULTILINE)
    found = {flag for each in spellings for flag in each.split(", ")}
    assert {"-p", "--allowed-tools"} <= found <= {*flags.USES, *flags.REFUSED}


def test_the_sdk_has_no_message_or_request_that_the_tables_lack():
    source, parser = inspect.getsource(query), inspect.getsource(message_parser.parse_message)
    read = {*re.findall(r'msg_type == "(\w+)"', source), *re.findall(r'\n {8}case "(\w+)"', parser)}
    assert {"transcript_mirror", "result"} <= read <= protocol.FROM_AGENT.keys()

    written = set(re.findall(r'"type": "(\w+)"', source + inspect.getsource(ClaudeSDKClient)))
    made_for_itself = {"system", "error", "end"}
    assert {"user"} <= written - made_for_itself <= protocol.FROM_PROGRAM.keys()

    handler = inspect.getsource(query.Query._handle_control_request)
    served = set(re.findall(r'subtype == "(\w+)"', handler))
    assert {"hook_callback"} <= served <= protocol.AGENT_REQUESTS.keys()

    sent = set(re.findall(r'"subtype": "(\w+)"', source)) - {"success", "error", "mirror_error"}
    assert {"interrupt"} <= sent <= protocol.PROGRAM_REQUESTS.keys()


async def test_the_sdk_sets_no_variable_that_we_do_not(monkeypatch):
    given = ClaudeAgentOptions(client_app="app/1", enable_file_checkpointing=True, env={"A": "b"})
    seen = {}

    async def open_process(command, *, env, **_):
        seen.update(env)
        raise OSError

    monkeypatch.setattr("anyio.open_process", open_process)
    monkeypatch.setattr("os.environ", {})
    with pytest.raises(Exception, match="Failed to start"):
        await SubprocessCLITransport("", given).connect()
    ours = options.command_for(given, None, orchestrator.SandboxConfig()).environment
    assert seen
    assert seen.items() <= ours.items()


def test_mirrored_transcripts_get_the_keys_that_the_sdk_would_give(tmp_path):
    variables = {"CLAUDE_CONFIG_DIR": str(tmp_path)}
    path = sdk.transcript_folder(Path("/srv/project"), variables) / "id.jsonl"
    key = file_path_to_session_key(str(path), str(tmp_path / "projects"))
    assert key == {"project_key": "-srv-project", "session_id": "id"}


def test_the_protocol_has_nothing_new_for_the_gate():
    assert " ".join(typing.get_args(PermissionMode)) == (
        "default acceptEdits plan bypassPermissions dontAsk auto"
    )
    assert len(typing.get_args(HookEvent)) == 10
    assert [field.name for field in dataclasses.fields(HookMatcher)] == [
        "matcher",
        "hooks",
        "timeout",
        "on_failure",
    ]
    assert " ".join(sorted(Transport.__abstractmethods__)) == (
        "close connect end_input is_ready read_messages write"
    )


def test_the_differential_suite_uses_every_client_method():
    folder = Path(__file__).parent
    suite = (folder / "scenarios.py").read_text() + (folder / "test_differential.py").read_text()
    methods = {name for name in vars(ClaudeSDKClient) if not name.startswith("_")}
    unused = {name for name in methods if f"client.{name}(" not in suite}
    assert unused == {"connect", "disconnect"}  # `async with` calls these


def test_only_one_module_touches_private_parts():
    package = Path(orchestrator.__file__).parent
    users = [p.name for p in package.rglob("*.py") if "claude_agent_sdk._" in p.read_text()]
    assert users == ["sdk.py"]
