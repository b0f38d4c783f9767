"""What the three clouds share: how the binary is put in their mode, and how the host logs in.

`awsAuthRefresh` and `gcpAuthRefresh` are never run: they open a browser, and a sandbox could
provoke them.
"""

import re
from collections.abc import Collection
from typing import ClassVar

from orchestrator.config.gateway import REGION, ModelCredential
from orchestrator.egress import login
from orchestrator.errors import ConfigError
from orchestrator.gateway.providers.anthropic import AUTH_TOKEN
from orchestrator.gateway.providers.base import Provider
from orchestrator.guard.model import choice, ids


class Cloud(Provider):
    only_bearer: ClassVar[bool] = True  # whatever the `kind` of `gateway.credential`
    id_shape: ClassVar[str] = ids.NAME

    def environment(self, port: int) -> dict[str, str]:
        return {
            choice.FLAGS[self.name]: "1",
            choice.skip_variable(self.name): "1",
            self.url_variable: f"http://127.0.0.1:{port}",
        }

    def defaults(self) -> dict[str, str]:
        return {name: self.variable(name) for name in self.variables if choice.about_models(name)}

    def ids(self, named: Collection[str]) -> ids.CloudIds:
        pins = choice.pinned(self.variables)
        return ids.CloudIds(self.id_shape, self.usual_ids(), {*named, *pins}, self.settings.models)

    def usual_ids(self) -> str:
        return ids.CLAUDE

    async def login(self) -> login.Login:
        if key := self.key():
            return await key.login(bearer=self.only_bearer and not self._signed_elsewhere)
        if self._signed_elsewhere:
            return login.Login()
        found = await login.fetch(self.name, self.variables)
        for secret in found.secrets:
            self.conceal(secret)
        return found

    def rejected(self) -> None:
        super().rejected()
        login.rejected(self.name, self.variables)

    def key_sources(self) -> tuple[ModelCredential, ...]:
        return (*self.keys, AUTH_TOKEN) if self._signed_elsewhere else self.keys

    def place(self, *names: str, shape: str = REGION) -> str:
        """The first of these variables that is set. It will be part of an address."""
        for name in filter(self.variable, names):
            if not re.fullmatch(shape, value := self.variable(name)):
                raise ConfigError(f"{name} must be a plain name, with no quotes, dots or slashes.")
            return value
        return ""

    @property
    def _signed_elsewhere(self) -> bool:
        """By a company's gateway, which may want a key of its own."""
        skips = choice.is_on(self.variable(choice.skip_variable(self.name)))
        return skips and bool(self.chosen_url)
