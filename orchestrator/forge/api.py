"""Calls a forge's API. The token goes to that one address: no redirect is followed."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import TypeVar

import httpx2
from pydantic import TypeAdapter, ValidationError

from orchestrator.egress import trust
from orchestrator.egress.company import proxy_for
from orchestrator.errors import OrchestratorError
from orchestrator.text import one_line

TIMEOUT_SECONDS = 60

Reply = TypeVar("Reply")


class ForgeError(OrchestratorError):
    """`code` is the HTTP status, or 0 if no answer came. `said` is the forge's own message."""

    def __init__(self, message: str, code: int, said: str = "") -> None:
        super().__init__(message)
        self.code, self.said = code, said

    @property
    def is_unanswered(self) -> bool:
        """Then the request may have taken effect, or not."""
        return not self.code or self.code >= 500


class Api:
    """`permission` says what a token needs, for when it is refused."""

    def __init__(self, url: str, token: str, permission: str) -> None:
        self._url, self._token, self._permission = url, token, permission

    def call(self, shape: type[Reply], method: str, path: str, **given: str | int) -> Reply:
        """`given` is the query of a GET, and the JSON body of any other request."""
        params, body = (given, None) if method == "GET" else (None, given)
        try:
            with self._client() as client:
                reply = client.request(method, self._url + path, params=params, json=body)
        except httpx2.RequestError as error:
            raise ForgeError(
                f"No answer from {self._url} ({self._shown(str(error) or repr(error))}). Check "
                "the network, HTTPS_PROXY and SSL_CERT_FILE, and push again.",
                code=0,
            ) from None
        code = reply.status_code
        if reply.is_success:
            with suppress(ValidationError):
                return TypeAdapter(shape).validate_json(reply.content)
        said = reply.reason_phrase
        with suppress(ValueError, RecursionError):
            said = ": ".join(_messages(reply.json())) or said
        said = self._shown(said.rstrip("."))
        mend = self._mend(code, said, reply.headers)
        raise ForgeError(f"{self._url} answered {code} ({said}). {mend}", code, said)

    def _client(self) -> httpx2.Client:
        via, tls = proxy_for(httpx2.URL(self._url)), trust.client_context(trust.host_certificates())
        proxy = via and httpx2.Proxy(via, ssl_context=tls if via.scheme == "https" else None)
        headers = {"authorization": f"Bearer {self._token}", "user-agent": "sandbox-orchestrator"}
        return httpx2.Client(
            headers=headers, verify=tls, proxy=proxy, trust_env=False, timeout=TIMEOUT_SECONDS
        )

    def _shown(self, text: str) -> str:
        return one_line(text.replace(self._token, "[token]"), 300)

    def _mend(self, code: int, said: str, headers: Mapping[str, str]) -> str:
        if code == 429 or (code == 403 and "rate limit" in said.lower()):
            wait = headers.get("retry-after", "")
            when = f"in {wait} s" if re.fullmatch(r"[0-9]{1,6}", wait) else "later"
            return f"That is its rate limit: push again {when}."
        if "GitHub Actions is not permitted" in said:
            return (
                'Turn on "Allow GitHub Actions to create and approve pull requests" under '
                "Settings, Actions, General, or put another token in GH_TOKEN."
            )
        if code == 401:
            return f"The token is wrong or has expired. Give one with {self._permission}."
        if code in (403, 404):
            return f"Check the remote's URL, and that the token has {self._permission}."
        if 300 <= code < 400:
            return "If the project has moved, give its new address with `git remote set-url`."
        if code < 300:
            return "That is not a reply of its API. Check `kind` and `api` under [[forges]]."
        return "Push again later." if code >= 500 else "Mend that, and push again."


def _messages(value: object, field: str = "") -> Iterator[str]:
    """The sentences in an error, in any of the shapes that the two forges give it."""
    match value:
        case str():
            yield f"{field} {value}".strip()
        case list():
            for each in value:
                yield from _messages(each, field)
        case {"field": str(name), "code": str(code), **rest} if "message" not in rest:
            yield f"{name} {code}"
        case {"message": dict(by_field)}:
            for name, each in by_field.items():
                yield from _messages(each, name)
        case dict():
            for key in ("message", "errors", "error", "error_description"):
                yield from _messages(value.get(key), field)
