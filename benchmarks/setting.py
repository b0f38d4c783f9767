"""What every benchmark starts from."""

import contextlib
import os
import subprocess
import sys
import tempfile


@contextlib.contextmanager
def clean_state():
    """No key or setting of the developer's, and a scratch state folder."""
    for name in [name for name in os.environ if name.startswith(("ANTHROPIC_", "CLAUDE"))]:
        del os.environ[name]
    with tempfile.TemporaryDirectory() as home:
        os.environ["ORCHESTRATOR_HOME"] = home
        yield home


@contextlib.contextmanager
def model_apart(arguments):
    """A `ScriptedModel(arguments)` in a process of its own, whose work is not the host's."""
    program = f"""
import select, sys
from orchestrator.testing import ScriptedModel, ToolUse
with ScriptedModel({arguments}) as model:
    print(model.url, flush=True)
    while not select.select([sys.stdin], [], [], 1)[0]:
        model.requests.clear()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as model:
        url = model.stdout.readline().strip()
        os.environ.update(ANTHROPIC_BASE_URL=url, ANTHROPIC_API_KEY="sk-ant-made-up-key")
        yield
