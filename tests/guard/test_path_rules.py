"""Ignore files are hostile, and matching them takes bounded memory."""

import subprocess
import sys

MATCHING = """
import random, resource
from orchestrator.config.workspace import WorkspaceSettings
from orchestrator.guard.files.rules import Place, PathRules

rules, place = PathRules(WorkspaceSettings()), Place()
for level in range(4):
    place = rules.enter(place, "", None, b"*a%s%d" % (b"?" * 40, level))
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
for _ in range(400):
    rules.place(place, "".join(random.choices("ab", k=250)), False)
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
"""


def test_short_ignore_files_cannot_fill_the_hosts_memory():
    # By way of a shell, or the child would start with this process's high-water mark.
    command = ["sh", "-c", '"$@"; exit', "sh", sys.executable, "-c", MATCHING]
    assert int(subprocess.check_output(command)) < 30_000  # KiB
