"""The example workflows' own scripts take an issue's text to a verified pull request."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from cryptography.hazmat.primitives import serialization as pem
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from orchestrator.records.keys import public_pem
from tests.cli.in_process import command
from tests.delivery.project import FILES, FIX
from tests.support.agents import bash
from tests.support.forges import GitHub, GitLab
from tests.workspace.trees import write

EXAMPLES = Path(__file__).parents[2] / "examples/ci"
ISSUE = 'The tax is wrong"; touch ran; echo "$(touch ran)'


def on_github(forge, key):
    steps = yaml.safe_load((EXAMPLES / "github.yml").read_text())["jobs"]["agent"]["steps"]
    (step,) = [each for each in steps if "env" in each]
    assert "${{" not in step["run"]
    given = {"TITLE": "Tax", "BODY": ISSUE, "NUMBER": "7", "GH_TOKEN": forge.token}
    given["RECEIPT_KEY"] = key.read_text()
    assert step["env"].keys() == {*given, "ANTHROPIC_API_KEY"}
    job = {"GITHUB_REPOSITORY": forge.project, "GITHUB_RUN_ID": "1", "RUNNER_TEMP": str(key.parent)}
    return step["run"], given | job


def on_gitlab(forge, key):
    job = yaml.safe_load((EXAMPLES / "gitlab.yml").read_text())["agent"]
    given = {"ISSUE": "7", "RECEIPT_KEY": str(key), "CI_PIPELINE_ID": "1"}
    given["CI_PROJECT_URL"] = forge.url.removesuffix(".git")
    return "\n".join(job["script"] + job["after_script"]), given


@pytest.mark.engine
@pytest.mark.parametrize(("kind", "job"), [(GitHub, on_github), (GitLab, on_gitlab)])
def test_an_issue_becomes_a_verified_pull_request(kind, job, script, tmp_path):
    model, key = script(bash(FIX), "Divide the tax by 100"), Ed25519PrivateKey.generate()
    private = key.private_bytes(pem.Encoding.PEM, pem.PrivateFormat.PKCS8, pem.NoEncryption())
    write(tmp_path, {"key.pem": private, "host.pem": public_pem(key), "issue.json": ISSUE})
    with kind(tmp_path / "server") as forge:
        forge.commit("main", FILES)
        shell, given = job(forge, tmp_path / "key.pem")
        of_the_forge = {k: v for k, v in forge.environment.items() if not k.startswith("GIT_")}
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        variables = os.environ | of_the_forge | given | {"HOME": str(tmp_path), "PATH": path}
        done = subprocess.run(
            ["bash", "-ec", shell],
            env=variables,
            cwd=tmp_path,
            input="",
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
    (request,) = forge.requests
    assert (request.title, request.head) == ("Divide the tax by 100", "agent/7-1")
    assert "Closes #7" in request.body
    assert "**Other attempts:** `1," in request.body
    assert ISSUE in model.requests[0].prompt
    assert not (tmp_path / "ran").exists()
    assert 'id="attempts"' in (tmp_path / "report.html").read_text()
    flags = ["--key", tmp_path / "host.pem", "--commit", forge.tip(request.head), "--require-pass"]
    assert command("receipt", "verify", tmp_path / "receipt.json", *flags).returncode == 0
