"""What passes for a trail, from bytes alone. The real writer is in tests/records/test_verify.py."""

import hashlib
import hmac
import json
from dataclasses import replace

import pytest

from orchestrator.guard.trail import HEAD_BYTES, Head, digest, judge
from orchestrator.guard.verdict import Denied


def rechain(lines):
    """What a forger without the key can do: renumber the lines and make every hash fit."""
    previous = "0" * 64
    for number, line in enumerate(lines, 1):
        event = json.loads(line) | {"seq": number, "prev": previous}
        line = json.dumps(event, separators=(",", ":")).encode() + b"\n"
        previous = hashlib.sha256(line).hexdigest()
        yield line


CHANGES = {
    "edited": lambda lines: [lines[0], lines[1].replace(b"deny", b"allow"), *lines[2:]],
    "last edited": lambda lines: [*lines[:-1], lines[-1].replace(b"ada", b"eve")],
    "removed": lambda lines: [lines[0], *lines[2:]],
    "first removed": lambda lines: lines[1:],
    "reordered": lambda lines: [lines[0], lines[2], lines[1], *lines[3:]],
    "inserted": lambda lines: [*lines[:2], *lines[1:]],
    "appended": lambda lines: [*lines, lines[1]],
    "tail cut": lambda lines: lines[:-1],
    "emptied": lambda lines: [],
}
DAMAGE = {
    "cut inside a line": lambda lines: [*lines[:-1], lines[-1][:50]],
    "half a line appended": lambda lines: [*lines, lines[1][:50]],
    "junk": lambda lines: [lines[0], b"\xff[\n", *lines[2:]],
    "nested junk": lambda lines: [b"[" * 100_000 + b"\n", *lines[1:]],
}


EVENT = {"time": "", "kind": "x", "source": "host", "data": {"user": "ada", "decision": "deny"}}
LINES = list(rechain(json.dumps(EVENT | {"n": number}) for number in range(5)))
HEAD = Head("run", len(LINES), digest(LINES[-1]))


def state(head, lines, **known):
    verdict, vouched = judge(head, lines, **known)
    assert verdict.allowed == (vouched is not None) == (verdict.by != "tampered")
    return verdict.by


def sign(message):
    return hmac.digest(b"key", message, "sha512")


def is_genuine(signature, message):
    return signature == sign(message)


@pytest.fixture(params=["complete", "crashed"])
def head(request):
    head = replace(HEAD, sealed=request.param == "complete")
    assert state(head, rechain(LINES)) == request.param  # by itself that changes nothing
    return head


@pytest.mark.parametrize("change", CHANGES | DAMAGE)
def test_any_change_is_caught(head, change):
    assert state(head, (CHANGES | DAMAGE)[change](LINES)) == "tampered"


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_caught_though_the_hashes_are_made_to_fit(head, change):
    assert state(head, rechain(CHANGES[change](LINES))) == "tampered"


def test_a_forged_event_cannot_pass_for_a_half_written_line():
    first, announced = LINES[:2]
    head = Head("run", 1, digest(first), pending=digest(announced))
    assert state(head, [first, announced.strip()]) == "crashed"
    assert state(head, [first, announced.strip().replace(b"deny", b"allow")]) == "tampered"


def test_a_living_writer_excuses_only_what_follows_an_unsealed_head():
    assert state(HEAD, [*LINES, b"more"], live=True) == "running"
    assert state(HEAD, LINES[:-1], live=True) == "tampered"
    assert state(replace(HEAD, sealed=True), [*LINES, b"more"], live=True) == "tampered"


def test_the_trail_must_be_the_one_that_the_store_remembers():
    sealed = replace(HEAD, sealed=True)
    assert state(sealed, LINES, run="run", last_hash=HEAD.hash) == "complete"
    assert state(sealed, LINES, run="another") == "tampered"
    assert state(sealed, LINES, last_hash=digest(b"later")) == "tampered"
    assert state(HEAD, LINES, last_hash=HEAD.hash) == "tampered"


def test_only_a_head_that_was_signed_as_one_is_read():
    signed = HEAD.signed(sign)
    assert (len(signed), Head.read(signed, is_genuine)) == (HEAD_BYTES, HEAD)
    statement = signed.splitlines(keepends=True)[0]
    for_another_purpose = statement + sign(statement).hex().encode()
    for forged in (signed.replace(b":5,", b":4,"), for_another_purpose, statement + b"\xff", b""):
        assert state(Head.read(forged, is_genuine), LINES) == "tampered"
    with pytest.raises(Denied, match="newer release"):
        Head.read(replace(HEAD, v=2).signed(sign), is_genuine)
