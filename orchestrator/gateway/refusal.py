"""The gateway's own answers, in the Messages API's error format so that the agent shows them."""

import json

from orchestrator.egress.http import Exchange

_KINDS = {
    400: "invalid_request_error",
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "billing_error",
    502: "api_error",
}


class Refusal(Exception):
    """Why a request gets no answer from the model. The container reads it, so it has no secret."""

    def __init__(self, reason: str, status: int = 400) -> None:
        super().__init__(reason)
        self.reason = reason
        self.status = status

    async def send(self, exchange: Exchange) -> None:
        error = {"type": _KINDS[self.status], "message": f"Sandbox gateway: {self.reason}"}
        headers = [
            (b"content-type", b"application/json"),
            (b"x-should-retry", b"true" if self.status == 502 else b"false"),
        ]
        body = json.dumps({"type": "error", "error": error}).encode()
        await exchange.respond(self.status, headers, body)
