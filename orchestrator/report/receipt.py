"""A run's receipt, version 1: what its audit trail says of its patch, as a signed statement.

A resumed run's patch is also the work of the runs before it, so their facts are in it too. It
names no folder of the host's, and holds no prompt.

The `subject` has the patch's `sha256` and, for a run from a URL, the `gitCommit` of each push of
exactly that patch. The predicate has:

    base           `repository`, `commit` and `baselineSha256`, and the paths kept from the sandbox
                   as `leftOut` and `leftOutCount`. If `repository` is null, the files came from a
                   folder and may differ from the commit.
    patch          The number of `files` and `heldFiles`.
    verification   Its `state`: passed, failed, none, or stale if the files changed afterwards.
                   Its `checks` have the fields of `_check`.
    run            The fields of `_run`. `hostsReached` leaves out the model provider, and
                   `recordingsSha256` is empty unless it was a replay. `policy` has the policy's
                   `sha256`, the `configSha256` of all settings and the number of `denials`.
                   `auditTrail` has the `sha256` of the last event, and the number of `events`.
    earlierRuns    The same for each run that this one resumes, or only the `id` of a removed one.

In an `isolation`, `lacks` lists any limits that were not in force. On bubblewrap, `imageDigest`
starts with `host:` and describes one machine, not any content.
"""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from orchestrator.config.policy import PolicySettings
from orchestrator.errors import ConfigError, OrchestratorError
from orchestrator.guard import dsse
from orchestrator.guard.policy.redaction import Redactor
from orchestrator.guard.verdict import Denied
from orchestrator.guard.verification import standing
from orchestrator.records import keys
from orchestrator.records.attempts import Race
from orchestrator.records.runs import RunRecord
from orchestrator.records.soundness import Unverified
from orchestrator.records.verify import read_events, verify
from orchestrator.records.wording import command_in_words, count, money
from orchestrator.store.baseline import Baseline
from orchestrator.store.saves import Save
from orchestrator.text import some
from orchestrator.workspace.changes import changes_of, save_behind
from orchestrator.workspace.delivery.commits import notes_of
from orchestrator.workspace.delivery.secrets import without_secrets

STATEMENT = "https://in-toto.io/Statement/v1"
PREDICATE = "urn:sandbox-orchestrator:receipt:v1"

Json = dict[str, Any]

_MAX_LISTED = 100
_STATES = {
    "passed": "passed, in a fresh sandbox that the agent never touched",
    "failed": "FAILED",
    "stale": "none of this patch: the files changed afterwards",
    "none": "none was run",
}


def statement(run: RunRecord) -> Json:
    changes = changes_of(run)
    save, patch = save_behind(changes), changes.sha256
    own = _run(run.folder)
    if own.get("status") is None:
        raise ConfigError(
            f"Run {run.id} is {run.status}, and only one that has ended has sealed its patch. "
            "Wait for it, or end it with `orchestrator resume`."
        )
    # The nearest run that verified anything decides, so that a resume clears no failure.
    ended = ([e["data"] for e in read_events(folder, "verify.ended")] for folder in save.lineage)
    state, checks = standing(next(filter(None, ended), []), patch)
    commits = [commit for commit, note in notes_of(run.folder).items() if note.get("exact")]
    return {
        "_type": STATEMENT,
        "subject": [
            {"name": "patch", "digest": {"sha256": patch}},
            *({"name": "commit", "digest": {"gitCommit": commit}} for commit in commits),
        ],
        "predicateType": PREDICATE,
        "predicate": {
            "base": _base(run, save),
            "patch": {"files": len(save.changes) - len(save.held), "heldFiles": len(save.held)},
            "verification": {"state": state, "checks": [*map(_check, checks)]},
            "run": own,
            "earlierRuns": [*map(_run, save.lineage[1:])],
        },
    }


def signed(stated: Json) -> str:
    key = keys.signing_key()
    return dsse.seal(stated, keys.id_of(key.public_key()), key.sign)


def opened(data: bytes, trusted: Iterable[Ed25519PublicKey]) -> Json:
    def is_genuine(key_id: str, signature: bytes, message: bytes) -> bool:
        return keys.is_genuine((k for k in trusted if keys.id_of(k) == key_id), signature, message)

    try:
        stated = dsse.unseal(data, is_genuine)
    except Denied as why:
        raise OrchestratorError(f"The receipt does not verify. {why}") from None
    if (stated.get("_type"), stated.get("predicateType")) != (STATEMENT, PREDICATE):
        raise ConfigError("The receipt is genuine, but from a newer release. Upgrade to read it.")
    return stated


def digests(stated: Json, kind: str) -> list[str]:
    return [each["digest"][kind] for each in stated["subject"] if kind in each["digest"]]


def in_words(stated: Json) -> list[tuple[str, str]]:
    """Its facts, for a terminal or a pull request. The values are untrusted."""
    facts = stated["predicate"]
    own, base, patch, verification = (facts[k] for k in ("run", "base", "patch", "verification"))
    runs = [run for run in (own, *facts["earlierRuns"]) if "auditTrail" in run]
    unknown = len(facts["earlierRuns"]) + 1 - len(runs)
    more = f", besides {count(unknown, 'removed run')}" if unknown else ""
    hosts = {host for run in runs for host in run["hostsReached"]}
    replayed = sorted({each for run in runs for each in run.get("recordingsSha256", ())})
    others = sum(run["attempts"] - 1 for run in runs)
    rows = [("Verification", _STATES[verification["state"]])]
    for check in verification["checks"]:
        ending = "cut short" if check["exitCode"] is None else f"exit code {check['exitCode']}"
        rows += [
            ("Command", f"{command_in_words(check['argv'])} ({ending})"),
            ("Protected", ", ".join(check["protect"]) or "nothing"),
            (
                "Changed there, and so not verified",
                _listed(check["protectedChanges"], check["protectedChangeCount"]),
            ),
        ]
    held = f", and {patch['heldFiles']:,} held back" if patch["heldFiles"] else ""
    folder = base["baselineSha256"] and "a folder, with whatever was not committed there"
    rows += [
        ("Base", " at ".join(filter(None, [base["repository"] or folder, base["commit"]]))),
        ("Left out of the sandbox", _listed(base["leftOut"], base["leftOutCount"])),
        ("Patch", f"sha256:{digests(stated, 'sha256')[0]} ({count(patch['files'], 'file')}{held})"),
        ("Commit", ", ".join(digests(stated, "gitCommit"))),
        ("Run", f"{own['id']} ({own['status']})"),
        ("Resumes", ", ".join(run["id"] for run in facts["earlierRuns"])),
        ("Other attempts", f"{others}, whose cost and hosts are not counted" if others else ""),
        ("Image", own["isolation"]["imageDigest"]),
        ("Isolation", "{runtime} on {backend}, seccomp {seccomp}".format_map(own["isolation"])),
        ("Limits not in force", ", ".join(own["isolation"].get("lacks", ()))),
        ("Policy", own["policy"]["sha256"] and f"sha256:{own['policy']['sha256']}"),
        ("Replayed, with no model, from", ", ".join(f"sha256:{each}" for each in replayed)),
        ("Hosts reached", (some(hosts) or "none but the model's") + more),
        ("Metered cost", money(sum(run["costUsd"] for run in runs)) + more),
        ("Audit trail", "sha256:{sha256} ({events:,} events)".format_map(own["auditTrail"])),
    ]
    return [(label, value) for label, value in rows if value]


def _listed(paths: list[str], number: int) -> str:
    return f"{count(number, 'path')}: {', '.join(paths)}" if number else ""


def _base(run: RunRecord, save: Save) -> Json:
    """From a URL the files were the commit's, less `leftOut`. A folder's may have been any."""
    baseline = Baseline.stored(save.baseline) if run.remote and save.baseline else Baseline()
    left_out = [*baseline.ignored, *baseline.withheld]
    return {
        "repository": run.remote and run.remote.url,
        "commit": save.head,
        "baselineSha256": save.baseline,
        "leftOut": left_out[:_MAX_LISTED],
        "leftOutCount": len(left_out),
    }


def _run(folder: Path) -> Json:
    if not folder.is_dir():
        return {"id": folder.name}
    verdict, head = verify(folder, run=folder.name)
    if head is None:
        raise Unverified(folder.name, f"Its audit trail does not verify: {verdict.reason}")
    last: dict[str, Json] = {}
    hosts, models, recordings, cost, denied = set(), set(), set(), 0.0, 0
    for event in read_events(folder):
        kind, data = event["kind"], event["data"]
        last[kind] = event
        if kind == "network.request" and data["decision"] == "allow":
            hosts.add(f"{data['host']}:{data['port']}")
        elif kind == "model.reply":
            cost += data["cost_usd"]
            models.add(data["model"])
            recordings.add(data.get("recording_sha256"))
        denied += data.get("decision") == "deny"
    ready, ended, setup = (
        last.get(kind, {}).get("data", {}) for kind in ("sandbox.ready", "run.ended", "setup.used")
    )
    return {
        "id": folder.name,
        "status": ended.get("status"),
        "attempts": len(race.runs) if (race := Race.read(folder)) else 1,
        "principal": last["run.started"]["principal"],
        "startedOn": last["run.started"]["time"],
        "finishedOn": last.get("run.ended", {}).get("time"),
        "isolation": _isolation(ready) | {"network": ready.get("network")},
        "setupSha256": setup.get("sha256"),
        "policy": {
            "sha256": ready.get("policy_sha256"),
            "configSha256": ready.get("config_sha256"),
            "denials": denied,
        },
        "hostsReached": sorted(hosts),
        "models": sorted(filter(None, models)),
        "recordingsSha256": sorted(filter(None, recordings)),
        "costUsd": ended.get("cost_usd") or round(cost, 6),
        "auditTrail": {"sha256": head.hash, "events": head.events, "sealed": head.sealed},
    }


def _check(ended: Mapping[str, Any]) -> Json:
    return {
        "argv": [without_secrets(word, Redactor(PolicySettings())) for word in ended["argv"]],
        "protect": ended["protect"],
        "passed": ended["passed"],
        "exitCode": ended["exit_code"],
        "protectedChanges": ended.get("protected_changes", []),
        "protectedChangeCount": ended.get("protected_count", 0),
        "isolation": _isolation(ended.get("isolation", {})),
        "setupSha256": ended.get("setup_sha256"),
    }


def _isolation(data: Mapping[str, Any]) -> Json:
    facts = {key: data.get(key) for key in ("backend", "runtime", "gvisor", "seccomp", "image")}
    lacks = {"lacks": data["lacks"]} if data.get("lacks") else {}
    return facts | lacks | {"imageDigest": data.get("image_digest")}
