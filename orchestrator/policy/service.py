"""Asks an external decision service. Anything but a clear answer in time is a denial.

Reasons reach the agent, so they never hold the service's address or its secret.
"""

import asyncio
import functools
import json
import os
import ssl
from typing import Any

import httpx2
import tenacity

from orchestrator import tls
from orchestrator.config.base import KIB
from orchestrator.config.policy import PolicySettings, ServiceAuth
from orchestrator.errors import ConfigError
from orchestrator.guard.policy.redaction import MARK
from orchestrator.guard.strict_json import parse_object
from orchestrator.policy.verdict import STRICTEST_FIRST, ToolCall, Verdict
from orchestrator.principal import Principal

MAX_ANSWER_BYTES = 64 * KIB
MAX_REASON = 2000  # characters; a reason is for a person or the model to read
ATTEMPTS = 3


class _NoAnswer(Exception):
    """The message completes "The decision service ..."."""


class _PassingFault(_NoAnswer):
    """A failure that another attempt may not meet."""


class DecisionService:
    def __init__(self, url: str, settings: PolicySettings, principal: Principal) -> None:
        self._url = url
        self._settings = settings
        self._principal = principal
        self._headers = {"content-type": "application/json", "accept-encoding": "identity"}
        self._secret = None
        if auth := settings.pdp_auth:
            self._secret = _secret(auth)
            self._headers[auth.header] = auth.template.replace("{}", self._secret)
        # No proxy from the environment and no redirect: the answer comes from pdp_url alone.
        self._client = httpx2.AsyncClient(verify=_trust(), trust_env=False, timeout=None)

    async def decide(self, call: ToolCall) -> Verdict:
        opa = self._settings.pdp_format == "opa"
        request = question(self._principal, call)
        body = json.dumps({"input": request} if opa else request).encode()
        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(_PassingFault),
            stop=tenacity.stop_after_attempt(ATTEMPTS),
            wait=tenacity.wait_random_exponential(multiplier=0.2, min=0.05),
            reraise=True,
        )
        try:
            async with asyncio.timeout(self._settings.pdp_timeout):
                verdict = read_answer(await retrying(self._post, body), opa=opa)
        except TimeoutError:
            fault = f"gave no answer in {self._settings.pdp_timeout:g} s (policy.pdp_timeout)"
        except _NoAnswer as error:
            fault = str(error)
        else:
            reason = verdict.reason.replace(self._secret, MARK) if self._secret else verdict.reason
            return Verdict(verdict.decision, reason[:MAX_REASON], verdict.by)
        return Verdict("deny", f"The decision service {fault}, so the call is denied.", "failure")

    async def aclose(self) -> None:
        await self._client.aclose()

    async def _post(self, body: bytes) -> bytes:
        try:
            async with self._client.stream(
                "POST", self._url, content=body, headers=self._headers
            ) as response:
                status = response.status_code
                if status != 200:
                    fault = _PassingFault if status >= 500 or status == 429 else _NoAnswer
                    raise fault(f"answered with status {status}")
                answer = b""
                async for chunk in response.aiter_raw():
                    answer += chunk
                    if len(answer) > MAX_ANSWER_BYTES:
                        raise _NoAnswer("answered with more than 64 KiB")
                return answer
        except httpx2.TransportError as error:
            raise _PassingFault(f"could not be reached ({type(error).__name__})") from None


def question(principal: Principal, call: ToolCall) -> dict[str, Any]:
    return {
        "subject": principal.model_dump(),
        "action": call.tool,
        "resource": call.input,
        "context": {
            "session": call.session,
            "toolUseID": call.tool_use_id,
            "agent": call.agent,
            "mode": call.mode,
            "mcpServer": call.mcp_server,
        },
    }


def read_answer(body: bytes, *, opa: bool) -> Verdict:
    try:
        answer: Any = parse_object(body)
    except ValueError:
        raise _NoAnswer("did not answer with one JSON object") from None
    if opa:
        if "result" not in answer:  # how OPA says, with status 200, that no rule defines it
            raise _NoAnswer("has no result for this input (is the rule undefined?)")
        answer = answer["result"]
        if isinstance(answer, bool):  # the usual `allow` rule
            answer = {"decision": "allow" if answer else "deny"}
    if not isinstance(answer, dict) or answer.get("decision") not in STRICTEST_FIRST:
        raise _NoAnswer('gave no decision of "allow", "deny" or "ask"')
    decision, reason = answer["decision"], answer.get("reason")
    if not isinstance(reason, str | None):
        raise _NoAnswer("gave a reason that is not text")
    return Verdict(decision, reason or f"The decision service said {decision}.", "service")


def _secret(auth: ServiceAuth) -> str:
    secret = os.environ.get(auth.env, "").strip()
    if not secret or not (secret.isascii() and secret.isprintable()):
        raise ConfigError(
            f"policy.pdp_auth names the variable {auth.env}, which is unset or is not one line "
            "of ASCII. Set it to the decision service's token."
        )
    return secret


@functools.cache
def _trust() -> ssl.SSLContext:
    """The host's certificate authorities, loaded once for all runs."""
    return tls.by_common_rules(httpx2.create_ssl_context())
