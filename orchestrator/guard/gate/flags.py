"""What becomes of each flag of the binary, and the permissions that the flags give on the host.

A new flag passes as it is. The program chose it and it acts inside, where nothing is trusted. The
host's permissions come only from the rows here, so it can open no host tool. If it is meant to
close one, only the binary obeys until it has a row. tests/agent/test_sdk_contract.py fails when
the installed binary or SDK has a flag with no row.
"""

import json
from collections.abc import Sequence
from typing import Literal

from orchestrator.guard.gate.permissions import Permissions, parse_rules
from orchestrator.guard.gate.protocol import Json, by_name
from orchestrator.guard.verdict import Denied

Flags = list[tuple[str, list[str]]]
"""Each flag with the values behind it."""
FlagUse = Literal[
    "allow", "deny", "tools", "mode", "managed", "servers", "folder", "file", "text", "host", "pass"
]

USES: dict[str, FlagUse] = by_name(
    {
        # The host's permissions follow these.
        "allow": "--allowedTools --allowed-tools",
        "deny": "--disallowedTools --disallowed-tools",
        "tools": "--tools",
        "mode": """--permission-mode --dangerously-skip-permissions --permission-prompt-tool
        --permission-prompts""",
        "managed": "--managed-settings",
        # These name things on the host, which are checked and brought in.
        "servers": "--mcp-config",
        "folder": "--add-dir --plugin-dir --plugin-dir-no-mcp",
        "file": "--system-prompt-file --append-system-prompt-file",
        # Free text: a value that starts with a dash is still a value.
        "text": "--system-prompt --append-system-prompt",
        # The host gives the binary its own version of these.
        "host": "--settings --resume --continue --session-mirror",
        "pass": """--agent --agents --allow-account-switch --allow-dangerously-skip-permissions
        --autocompact --await-initialize --ax-screen-reader --background --bare --betas --bg --brief
        --channels --chrome --cloud --debug --debug-to-stderr --desktop --disable-slash-commands
        --effort --environment --exclude-dynamic-system-prompt-sections --fallback-model --file
        --fork-session --forward-subagent-text --help --ide --include-hook-events
        --include-partial-messages --initialize-fields --input-format --json-schema
        --managed-settings-in-initialize --max-budget-usd --max-thinking-tokens --max-turns --model
        --name --no-chrome --no-session-persistence --output-format --plugin-url --print
        --prompt-suggestions --remote-control --remote-control-session-name-prefix
        --replay-user-messages --restricted --resume-drops-turn --resume-session-at --safe-mode
        --session-id --setting-sources --strict-mcp-config --system-prompt-snapshot --task-budget
        --teleport --thinking --thinking-display --tmux --verbose --version --worktree
        -c -d -h -n -p -r -v -w""",
    }
)
REFUSED = {
    "--sdk-url": "the control channel must be the pipe, where the gate is",
    "--debug-file": "it would be written inside and lost; use the stderr callback",
    "--project-config-root": "the workspace is the only project inside; use `settings`",
    "--from-pr": "the sandbox resumes by session id only",
}


def read(arguments: Sequence[str]) -> Flags:
    flags: Flags = []
    for argument in arguments:
        text_is_due = flags and not flags[-1][1] and USES.get(flags[-1][0]) == "text"
        if argument.startswith("-") and not text_is_due:
            flag, equals, value = argument.partition("=")
            if flag in REFUSED:
                raise Denied(f"{flag} is not supported in a sandbox: {REFUSED[flag]}.")
            flags.append((flag, [value] if equals else []))
        elif flags:
            flags[-1][1].append(argument)
        else:
            raise Denied(f"The argument {argument!r} follows no flag. Pass the SDK's own.")
    return flags


def last_values(flags: Flags) -> dict[str, str]:
    return {flag: values[-1] if values else "" for flag, values in flags}


def permissions(flags: Flags, settings: Json) -> Permissions:
    """From the flags and settings as they go in, with any file already read."""
    last = last_values(flags)
    bypass = "--dangerously-skip-permissions" in last
    prompts = last.get("--permission-prompts") != "none"
    given = Permissions(
        "bypassPermissions" if bypass else last.get("--permission-mode"),
        can_ask=prompts and last.get("--permission-prompt-tool") == "stdio",
    )
    for flag, values in flags:
        match use := USES.get(flag):
            case "allow" | "deny":
                given.add_rules(use, values)
            case "tools":
                given.limit_built_in_tools({rule.tool for rule in parse_rules(",".join(values))})
            case "managed" if values:
                given.add_settings(json.loads(values[0]))
    given.add_settings(settings)
    return given
