"""A DSSE envelope around an in-toto statement: how it is signed, and whether it is genuine.

See https://github.com/secure-systems-lab/dsse. The format lets a reader pass over a key's id and
the spare bits of base64. This reader does not, so that no change to an envelope's content passes.
"""

import base64
import json
from collections.abc import Callable
from typing import Any

from orchestrator.guard.strict_json import parse_object
from orchestrator.guard.verdict import Denied

PAYLOAD_TYPE = "application/vnd.in-toto+json"


def seal(statement: dict[str, Any], key_id: str, sign: Callable[[bytes], bytes]) -> str:
    """One line of JSON."""
    payload = json.dumps(statement, separators=(",", ":")).encode()
    envelope = _envelope(payload, key_id, sign(_to_sign(payload)))
    return json.dumps(envelope, separators=(",", ":"))


def unseal(data: bytes, is_genuine: Callable[[str, bytes, bytes], bool]) -> dict[str, Any]:
    """The statement, if `is_genuine(key_id, signature, message)`. It is not parsed until then."""
    try:
        envelope = parse_object(data)
        (signed,) = envelope["signatures"]
        payload, signature = base64.b64decode(envelope["payload"]), base64.b64decode(signed["sig"])
        key_id = str(signed["keyid"])
    except (ValueError, LookupError, TypeError):
        raise Denied("It is not a DSSE envelope with one signature.") from None
    if envelope != _envelope(payload, key_id, signature):
        raise Denied("Its envelope was changed.")
    if not is_genuine(key_id, signature, _to_sign(payload)):
        raise Denied("It was changed, or another key signed it.")
    return parse_object(payload)


def _to_sign(payload: bytes) -> bytes:
    """The audit trail's key signs this too. Its messages start otherwise, so none passes here."""
    kind = PAYLOAD_TYPE.encode()
    return b"DSSEv1 %d %s %d %s" % (len(kind), kind, len(payload), payload)


def _envelope(payload: bytes, key_id: str, signature: bytes) -> dict[str, Any]:
    return {
        "payloadType": PAYLOAD_TYPE,
        "payload": base64.b64encode(payload).decode(),
        "signatures": [{"keyid": key_id, "sig": base64.b64encode(signature).decode()}],
    }
