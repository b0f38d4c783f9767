"""Claude in Microsoft Foundry: the Messages API, where a model's id is a deployment's name.

Its US data zone costs a tenth more, which is charged only if a reply says `inference_geo: "us"`.
"""

from orchestrator.config.gateway import ModelCredential
from orchestrator.errors import ConfigError
from orchestrator.gateway.providers.cloud import Cloud

_RESOURCE = "ANTHROPIC_FOUNDRY_RESOURCE"


class Foundry(Cloud):
    name, url_variable = "foundry", "ANTHROPIC_FOUNDRY_BASE_URL"
    keys = (
        ModelCredential(env="ANTHROPIC_FOUNDRY_AUTH_TOKEN", kind="bearer"),
        ModelCredential(env="ANTHROPIC_FOUNDRY_API_KEY"),
    )
    only_bearer = False

    def own_url(self, model: str) -> str:
        if not (resource := self.place(_RESOURCE, shape=r"[A-Za-z0-9][A-Za-z0-9-]*")):
            raise ConfigError(f"Foundry needs an address. Set {_RESOURCE} or gateway.base_url.")
        return f"https://{resource}.services.ai.azure.com/anthropic"
