"""What local rules and the audit trail add to a tool call: `python -m benchmarks.policy`.

All 1,000 rules are for the tool that is called, and none matches, so every one is tried.
Each call is decided, then written and signed, with redaction on.
"""

import argparse
import asyncio
import statistics
import time

from benchmarks.setting import clean_state
from orchestrator.config import SandboxConfig
from orchestrator.errors import Status
from orchestrator.guard.policy.call import ToolCall
from orchestrator.guard.policy.redaction import Redactor
from orchestrator.policy.policy import Policy
from orchestrator.principal import Principal
from orchestrator.records.runs import RunStore

COMMAND = ToolCall("Bash", {"command": "python -m pytest -q tests/test_parser.py -k unicode"})
SCRIPT = ToolCall("Bash", {"command": "cat > notes.txt <<EOF\n" + "a line of the notes\n" * 100})
WRITE = ToolCall("Write", {"file_path": "src/../src/parser.py", "content": "x = 1\n" * 2000})
CASES = [
    ("A command", COMMAND, 0),
    ("A command", COMMAND, 1000),
    ("A 2 KB script", SCRIPT, 1000),
    ("A 12 KB file write", WRITE, 1000),
]


def config_for(tool: str, count: int) -> SandboxConfig:
    name, shapes = {
        "Bash": ("command", ["tool{} *", "* --flag{} *", "*host{}.example.com*"]),
        "Write": ("file_path", ["team{}/*", "*.ext{}", "*/secret{}/*"]),
    }[tool]
    rules = [
        {
            "tool": tool,
            "match": {name: shapes[number % 3].format(number)},
            "decision": ("deny", "deny", "ask", "allow")[number % 4],
        }
        for number in range(count)
    ]
    redact = {"values": ["a-made-up-secret"], "patterns": ["AKIA[0-9A-Z]{16}"]}
    return SandboxConfig(policy={"rules": rules, "redact": redact})


async def measure(call: ToolCall, rules: int, calls: int) -> list[float]:
    config, principal = config_for(call.tool, rules), Principal(user="benchmark")
    policy = Policy(config.policy, principal)
    run = RunStore(config.records).begin(principal, redactor=Redactor(config.policy))
    times = []
    for _ in range(1 + calls):
        start = time.perf_counter()
        verdict = await policy.decide(call)
        said = {"decision": verdict.decision, "reason": verdict.reason, "by": verdict.by}
        run.trail.record("tool.verdict", tool=call.tool, input=call.input, **said)
        times.append((time.perf_counter() - start) * 1000)
    run.finish(Status.DONE)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    calls = 20 if parser.parse_args().quick else 2000
    print("| Call | Rules | Median | 99th percentile | First call |\n|---|--:|--:|--:|--:|")
    with clean_state():
        for label, call, rules in CASES:
            first, *rest = asyncio.run(measure(call, rules, calls))
            slow = statistics.quantiles(rest, n=100, method="inclusive")[-1]
            figures = " | ".join(f"{ms:.2f} ms" for ms in (statistics.median(rest), slow, first))
            print(f"| {label} | {rules:,} | {figures} |")


if __name__ == "__main__":
    main()
