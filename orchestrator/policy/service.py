"""Puts a call to the decision service. What comes back is judged by guard/policy/service.py."""

import functools
import json
import os
import ssl
from contextlib import aclosing

import anyio
import httpx2
import tenacity

from orchestrator import tls
from orchestrator.config.policy import PolicySettings
from orchestrator.errors import ConfigError
from orchestrator.guard.policy.call import ToolCall
from orchestrator.guard.policy.service import MAX_ANSWER_BYTES, no_answer, read_answer
from orchestrator.guard.verdict import Verdict
from orchestrator.principal import Principal
from orchestrator.tasks import shielded

ATTEMPTS = 3


class DecisionService:
    def __init__(self, url: str, settings: PolicySettings, principal: Principal) -> None:
        self._url, self._principal = url, principal
        self._opa, self._timeout = settings.pdp_format == "opa", settings.pdp_timeout
        self._headers = {"content-type": "application/json", "accept-encoding": "identity"}
        self._secret = None
        if auth := settings.pdp_auth:
            self._secret = _secret(auth.env)
            self._headers[auth.header] = auth.template.replace("{}", self._secret)
        # No proxy from the environment and no redirect: the answer comes from pdp_url alone.
        self._client = httpx2.AsyncClient(verify=trust(), trust_env=False, timeout=None)

    async def decide(self, call: ToolCall) -> Verdict:
        question = {
            "subject": self._principal.model_dump(),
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
        body = json.dumps({"input": question} if self._opa else question).encode()
        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(httpx2.TransportError)
            | tenacity.retry_if_result(lambda reply: reply[0] == 429 or reply[0] >= 500),
            stop=tenacity.stop_after_attempt(ATTEMPTS),
            wait=tenacity.wait_random_exponential(multiplier=0.2, min=0.05),
            sleep=anyio.sleep,
            retry_error_callback=lambda last: last.outcome and last.outcome.result(),
        )
        with anyio.move_on_after(self._timeout):
            try:
                reply: tuple[int, bytes] = await retrying(self._post, body)
            except httpx2.TransportError as error:
                return no_answer(f"could not be reached ({type(error).__name__})")
            return read_answer(*reply, opa=self._opa, secret=self._secret)
        return no_answer(f"gave no answer in {self._timeout:g} s (policy.pdp_timeout)")

    async def aclose(self) -> None:
        with shielded(self._timeout):
            await self._client.aclose()

    async def _post(self, body: bytes) -> tuple[int, bytes]:
        """The status and, with a 200, enough of the answer to tell whether it is too long."""
        answer = b""
        request = self._client.stream("POST", self._url, content=body, headers=self._headers)
        async with request as response, aclosing(response.aiter_raw()) as chunks:
            if response.status_code == 200:
                async for chunk in chunks:
                    if len(answer := answer + chunk) > MAX_ANSWER_BYTES:
                        break
        return response.status_code, answer


def _secret(variable: str) -> str:
    secret = os.environ.get(variable, "").strip()
    if not secret or not (secret.isascii() and secret.isprintable()):
        raise ConfigError(
            f"policy.pdp_auth names the variable {variable}, which is unset or is not one line "
            "of ASCII. Set it to the decision service's token."
        )
    return secret


@functools.cache
def trust() -> ssl.SSLContext:
    """The host's certificate authorities, loaded once for all runs."""
    return tls.by_common_rules(httpx2.create_ssl_context())
