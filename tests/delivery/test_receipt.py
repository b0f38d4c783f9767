"""A receipt says what happened, anyone can check it, and nobody can change it."""

import asyncio
import codecs
import hashlib
import json
import shutil

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import load_pem_public_key
from google.protobuf import json_format
from in_toto_attestation.v1 import statement_pb2
from in_toto_attestation.v1.statement import Statement
from securesystemslib.dsse import Envelope
from securesystemslib.exceptions import VerificationError
from securesystemslib.signer import SSlibKey

from orchestrator import OrchestratorError, Sandbox
from orchestrator.records import keys
from orchestrator.report import receipt
from tests.cli.in_process import command
from tests.delivery.project import FIX, TEST, VERIFY, statement_of
from tests.support.agents import bash
from tests.support.projects import write

pytestmark = pytest.mark.engine


@pytest.fixture
def papers(forge, script, cli, tmp_path, monkeypatch):
    """The current folder, with a verified run's receipt and patch, and the host's public key."""
    script(bash(FIX), "Fixed")
    assert cli("run", "Fix it", "--workspace", forge.url, *VERIFY).returncode == 0
    asked = {"receipt.json": ["receipt"], "host.pem": ["audit", "key"], "run.patch": ["diff"]}
    monkeypatch.chdir(write(tmp_path / "papers", {n: command(*c).stdout for n, c in asked.items()}))
    return tmp_path / "papers"


def check(*flags, **how):
    file = "-" if how else "receipt.json"
    return command("receipt", "verify", file, "--key", "host.pem", *flags, **how)


def test_independent_libraries_accept_it(papers, forge):
    public = (papers / "host.pem").read_bytes()
    key = SSlibKey.from_crypto(load_pem_public_key(public), hashlib.sha256(public).hexdigest())
    envelope = Envelope.from_dict(json.loads((papers / "receipt.json").read_text()))
    assert envelope.verify([key], threshold=1) == {key.keyid: key}
    assert envelope.payload_type == "application/vnd.in-toto+json"
    Statement.copy_from_pb(
        json_format.Parse(envelope.payload, statement_pb2.Statement())
    ).validate()

    stated, shown = json.loads(envelope.payload), json.loads(command("show", "--json").stdout)
    facts, patch = stated["predicate"], hashlib.sha256((papers / "run.patch").read_bytes())
    assert stated["subject"] == [{"name": "patch", "digest": {"sha256": patch.hexdigest()}}]
    assert (facts["base"]["repository"], facts["base"]["commit"]) == (forge.url, forge.tip("main"))
    run, trail = facts["run"], json.loads(command("audit", "verify", "--json").stdout)
    assert run["auditTrail"] == {"sha256": trail["hash"], "events": trail["events"], "sealed": True}
    assert run["costUsd"] == shown["cost_usd"] > 0
    assert run["isolation"]["imageDigest"].startswith("sha256:")
    assert (run["isolation"]["runtime"], run["hostsReached"]) == ("runc", [])
    assert facts["verification"]["state"] == "passed"
    assert b"Fix it" not in envelope.payload

    envelope.payload = envelope.payload.replace(b"runc", b"rund")
    with pytest.raises(VerificationError):
        envelope.verify([key], threshold=1)


def test_changing_any_byte_is_caught(papers, state_folder, monkeypatch):
    monkeypatch.setenv("ORCHESTRATOR_HOME", str(elsewhere := papers / "no-state"))
    done = check("--patch", "run.patch", "--require-pass")
    assert (done.returncode, f"Command: {TEST} (exit code 0)" in done.stdout) == (0, True)
    assert not elsewhere.exists()

    genuine, key = (papers / "receipt.json").read_bytes(), keys.read_public_key(papers / "host.pem")
    for at in range(len(genuine)):
        with pytest.raises(OrchestratorError, match="does not verify"):
            receipt.opened(genuine[:at] + bytes([genuine[at] ^ 1]) + genuine[at + 1 :], [key])
    assert check(input=genuine.replace(b"eyJ", b"eyK", 1)).returncode == 1

    (papers / "run.patch").write_text((papers / "run.patch").read_text().replace("100", "101"))
    done = check("--patch", "run.patch")
    assert (done.returncode, done.stdout, "not of this patch" in done.stderr) == (1, "", True)
    assert "not of this commit" in check("--commit", "0" * 40).stderr
    (papers / "host.pem").write_bytes(keys.public_pem(Ed25519PrivateKey.generate()))
    assert "another key signed it" in check().stderr


def test_a_receipt_as_people_save_it(papers):
    genuine = (papers / "receipt.json").read_text()
    pretty = json.dumps(json.loads(genuine), indent=2, sort_keys=True).replace("\n", "\r\n")
    assert check(input=codecs.BOM_UTF8 + pretty.encode()).stdout == check().stdout != ""
    assert "UTF-16" in check(input=genuine.encode("utf-16")).stderr
    for junk in ["", "[]", '{"signatures": 1}', '{"payload": 1, "signatures": [{}]}', genuine * 2]:
        assert "not a DSSE envelope" in check(input=junk or b"\n").stderr


def test_a_resumed_run_answers_for_the_runs_before_it(script, cli, forge, tmp_path, state_folder):
    script(bash("curl -s localhost:7000; echo 1 > a"), "One", bash("echo 2 > b"), "Two")
    place = forge.origin.split("/")[2]
    (config := tmp_path / "c.toml").write_text(f'[[network.forwards]]\nport = 7000\nto = "{place}"')
    first = json.loads(cli("run", "Go", "--json", "--config", config).stdout)
    (config := tmp_path / "d.toml").write_text('[[policy.rules]]\ntool = "Read"\ndecision = "deny"')
    assert cli("resume", "last", "More", "--config", config).returncode == 0
    facts = statement_of()["predicate"]
    (earlier,) = facts["earlierRuns"]
    assert (earlier["id"], earlier["hostsReached"]) == (first["run_id"], [place])
    assert earlier["policy"]["sha256"] != facts["run"]["policy"]["sha256"]
    assert dict(receipt.in_words(statement_of()))["Hosts reached"] == place
    unverified = command(
        "receipt", "verify", "-", "--require-pass", input=command("receipt").stdout
    )
    assert (unverified.returncode, "passed no verification" in unverified.stderr) == (1, True)

    trail = state_folder / "runs" / first["run_id"] / "audit.jsonl"
    trail.write_bytes(trail.read_bytes().replace(b'"allow"', b'"deny"'))
    refused = command("receipt")
    assert (refused.returncode, refused.stdout, "does not verify" in refused.stderr) == (
        3,
        "",
        True,
    )
    shutil.rmtree(trail.parent)
    assert "besides 1 removed run" in dict(receipt.in_words(statement_of()))["Hosts reached"]


async def test_a_run_that_has_not_ended_has_none():
    async with Sandbox() as box:
        refused = await asyncio.to_thread(command, "receipt", box.run_id)
        assert (refused.returncode, "is running" in refused.stderr) == (2, True)
    assert statement_of(box.run_id)["predicate"]["run"]["status"] == "done"
