"""Claude Code's tools, and a rule's `tool` text read as a list of them.

A test holds the table to what the real binary offers. A tool that is not in it can still be named.
"""

import functools
import re
from typing import NamedTuple

from orchestrator.config.hosts import host_in
from orchestrator.config.spelling import fold, nearest, tidy

_TABLE = """
Agent description prompt subagent_type model effort run_in_background isolation
AskUserQuestion questions answers annotations metadata
Bash command timeout description run_in_background dangerouslyDisableSandbox
CronCreate cron prompt recurring durable
CronDelete id
CronList
Edit file_path old_string new_string replace_all
EnterPlanMode
EnterWorktree name path
ExitWorktree action discard_changes
Glob pattern path
Grep pattern path glob output_mode -B -A -C context -n -i -o type head_limit offset multiline
ListAgents channel q cursor
Monitor description timeout_ms command ws
NotebookEdit notebook_path cell_id new_source cell_type edit_mode
Read file_path offset limit pages allow_large
ReportFindings level findings
ScheduleWakeup delaySeconds reason prompt stop noop
SendMessage to summary message notify_when_idle
Skill skill args
TaskCreate subject description activeForm metadata
TaskGet taskId
TaskList
TaskStop task_id shell_id
TaskUpdate taskId subject description activeForm status addBlocks addBlockedBy owner metadata
TodoWrite todos
ToolSearch query max_results
WebFetch url prompt offset
WebSearch query allowed_domains blocked_domains
Workflow script name description title args scriptPath resumeFromRunId
Write file_path content
"""
ARGUMENTS = {tool: names for tool, *names in map(str.split, _TABLE.strip().splitlines())}
# Offered only in some set-ups, or given arguments that are not in their schema.
_OTHERS = "ExitPlanMode ListMcpResourcesTool LSP PowerShell ReadMcpResourceTool StructuredOutput"
TOOLS = (*ARGUMENTS, *_OTHERS.split())
RENAMED = {"Task": "Agent", "KillShell": "TaskStop", "KillBash": "TaskStop"}
REMOVED = {
    "BashOutput": "Read",
    "LS": "Bash",
    "MultiEdit": "Edit",
    "NotebookRead": "Read",
    "SlashCommand": "Skill",
    "TaskOutput": "Read",
    "TodoRead": "TodoWrite",
}
"""Each with the tool that does its work now, and more besides."""
SUBJECTS = {
    **dict.fromkeys(["Bash", "Monitor", "PowerShell"], "command"),
    **dict.fromkeys(["Read", "Edit", "Write", "MultiEdit"], "file_path"),
    **dict.fromkeys(["NotebookEdit", "NotebookRead"], "notebook_path"),
    **dict.fromkeys(["Glob", "Grep", "LS"], "path"),
    **dict.fromkeys(["Skill", "SlashCommand"], "skill"),
    "Agent": "subagent_type",
    "WebFetch": "url",
}
"""The argument that the text in `Tool(...)` is about."""
PATH_ARGUMENTS = frozenset({"file_path", "notebook_path", "path"})

_SPELLINGS = {fold(name): RENAMED.get(name, name) for name in (*TOOLS, *RENAMED, *REMOVED)}
_NAME = r"(?:\[[^\]]+\]|[\w*?.-])+"
# Parentheses inside are plain text, so an entry ends only where the text does or another begins.
_ENTRY = re.compile(
    rf"({_NAME})(?:\s*\((.*?)\)(?=[\s,|;]*$|[\s,|;]+(?:{_NAME}\(|[A-Z]\w+\s*[,|]|{_NAME}$)))?"
    r"(\s*[,|;][\s,|;]*|\s+|$)",
    re.ASCII | re.DOTALL,
)
_GROUP = re.compile(r"\^?(?:[({]([\w\s,|.*-]+)[)}]|(.*?))\$?", re.DOTALL)
_DOMAIN = re.compile(r"domain\s*:\s*([a-z0-9_*-]+(?:\.[a-z0-9_*-]+)*)\.?", re.IGNORECASE | re.ASCII)


class ToolPattern(NamedTuple):
    """`Bash(git push:*)`, `Agent(model:opus)`, or a name alone."""

    tool: str
    """A glob, in which a known tool has its own spelling."""
    argument: str = ""
    pattern: str = ""

    @property
    def is_about_subject(self) -> bool:
        return self.argument == SUBJECTS.get(self.tool)


@functools.lru_cache(maxsize=2**14)
def entries(written: str) -> tuple[ToolPattern, ...]:
    """Raises ValueError for text that no call could match."""
    group = _GROUP.fullmatch(tidy(written))  # a hook's matcher, such as ^(Write|Edit)$
    assert group is not None
    text = group[1] or group[2]
    if fold(text) in _SPELLINGS:
        return (ToolPattern(_name(text)),)
    found: list[ToolPattern] = []
    position, spaced = 0, False
    while position < len(text) or not found:
        if not (entry := _ENTRY.match(text, position)):
            raise _unreadable(written)
        if found and found[-1].tool.startswith("mcp__") and re.match(r"(?!mcp)[a-z]", entry[1]):
            # mcp__files__read|write is not about Claude Code's Write.
            raise ValueError(f"{written!a} lists {entry[1]!r} alone; write each mcp__SERVER__TOOL")
        found.append(_entry(_name(entry[1]), entry[2]))
        position, spaced = entry.end(), spaced or entry[3].isspace()
    # Spaces separate tools in Claude Code's flags, but "Bash git push" is no list.
    if spaced and not all(e.tool in TOOLS or e.tool.startswith("mcp__") for e in found):
        raise _unreadable(written)
    return tuple(found)


def argument_of(tool: str, name: str) -> str:
    """The tool's own spelling of an argument, if it has one like this."""
    known = ARGUMENTS.get(tool, ())
    alike = (each for each in known if fold(each) == fold(name))
    return name if name in known else next(alike, name)


@functools.lru_cache(maxsize=1024)
def argument_meant(tool: str, written: str, any_path: bool) -> str:
    """With `any_path`, `path` and `file_path` both stand for whichever of them the tool has."""
    subject = SUBJECTS.get(tool)
    if any_path and subject in PATH_ARGUMENTS and fold(written) in map(fold, PATH_ARGUMENTS):
        return subject
    return argument_of(tool, tidy(written))


def _name(text: str) -> str:
    """No tool's name has a dot: `.*` is a regular expression's, and any other becomes `_`."""
    name = re.sub(r"(?i)^mcp__", "mcp__", text).replace(".*", "*").replace(".", "_")
    return _SPELLINGS.get(fold(text), name)


def _entry(tool: str, inside: str | None) -> ToolPattern:
    if tool in ("Read", "Edit") and inside == "*":  # every path, for all the tools of its kind
        inside = "//**"
    if inside is None or (inside := inside.strip()) in ("*", "*:*", ":*"):
        return ToolPattern(tool)
    inside = re.sub(r"\\([()])", r"\1", inside)
    subject = SUBJECTS.get(tool, "")
    name, colon, value = (part.strip() for part in inside.partition(":"))
    name = argument_of(tool, name)
    is_argument = name in ARGUMENTS[tool] if tool in ARGUMENTS else not subject
    is_prefix = subject == "command" and value == "*"  # Bash(timeout:*) is about a program
    if colon and is_argument and name.replace("-", "_").isidentifier() and not is_prefix:
        if name != subject:
            return ToolPattern(tool, name, value)
        inside = value
    if not subject or not inside:
        right = tool not in TOOLS and nearest(tool, SUBJECTS)
        mend = f"{right}({inside})" if right else f"{tool}(ARGUMENT:PATTERN)"
        raise ValueError(f"{tool}({inside}) names no argument; write {mend}, or {right or tool}")
    if subject == "url":
        if not (domain := _DOMAIN.fullmatch(inside)):
            host = (host_in(inside) or "example.com").partition(":")[0]
            raise ValueError(f"WebFetch({inside}) names no domain; write WebFetch(domain:{host})")
        inside = domain[1].lower()
    if inside.startswith("!") and subject.endswith("path"):
        raise ValueError(
            f"{tool}({inside}) is an exception, and rules have none; narrow the others"
        )
    return ToolPattern(tool, subject, inside)


def _unreadable(written: str) -> ValueError:
    text = tidy(written)
    first, rest = [*re.split(r"[\s:(]+", text, maxsplit=1), ""][:2]
    if text.lower().startswith("mcp"):
        mend = "mcp__" + re.sub(
            r"[^\w*-]", "_", re.sub(r"[:/]+", "__", text[3:]), flags=re.ASCII
        ).lstrip("_")
    elif rest and (tool := nearest(first, SUBJECTS, 0.75)):
        mend = f"{tool}({rest.strip('()')})"
    else:
        mend = nearest(text, TOOLS) or "Bash(git push *)"
    return ValueError(f"{written!a} can match no tool; write it like {mend!r}")
