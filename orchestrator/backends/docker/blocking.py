"""docker-py, for pulls and builds, kept from handing the engine more logins than a job needs."""

import json
import logging
import ssl
import warnings
from collections.abc import Iterator
from typing import IO

import docker
from docker import auth
from docker.errors import APIError, DockerException, InvalidConfigFile
from requests.adapters import HTTPAdapter

from orchestrator.backends.docker.address import Address, docker_settings, tls_context
from orchestrator.errors import ConfigError
from orchestrator.guard.isolation.wanted import Json
from orchestrator.text import one_line

log = logging.getLogger(__name__)

# It warns of a missing credential helper and then raises, which `login_for` reports.
warnings.filterwarnings("ignore", module="docker.credentials.store")


class _Verifying(HTTPAdapter):
    def __init__(self, context: ssl.SSLContext) -> None:
        super().__init__()
        self.init_poolmanager(1, 10, ssl_context=context)


def client(address: Address, version: str) -> docker.APIClient:
    folder = address.certificates
    tls = folder and docker.TLSConfig(ca_cert=str(folder / "ca.pem"), verify=True)
    try:
        made = docker.APIClient(address.url, version, timeout=600, tls=tls or False)
    except (InvalidConfigFile, ValueError):
        raise ConfigError(
            'A login under "auths" in Docker\'s config.json is empty or malformed. '
            "Remove it with `docker logout REGISTRY`, or by hand."
        ) from None
    made.trust_env = False  # or REQUESTS_CA_BUNDLE would replace the engine's own CA
    if folder:
        made.mount("https://", _Verifying(tls_context(folder)))
    return made


def login_for(image: str) -> Json:
    """The login for this image's registry alone. As for `docker pull`, a broken one is none."""
    registry, _ = auth.resolve_repository_name(image)
    # Given no settings at all, it would look outside DOCKER_CONFIG.
    logins = auth.load_config(config_dict={"auths": {}} | docker_settings())
    try:
        return dict(logins.resolve_authconfig(registry) or {})
    except (DockerException, ValueError, KeyError, TypeError) as error:
        log.warning(
            "Pulling with no login, because docker-credential-%s failed for %s (%s). If one is "
            "needed, mend `credsStore` or `credHelpers` in Docker's config.json.",
            logins.get_credential_store(registry),
            registry,
            one_line(str(error.__cause__ or error), 200),
        )
        return {}


def build(api: docker.APIClient, context: IO[bytes], query: dict[str, str]) -> Iterator[Json]:
    """Its own `build` runs every credential helper and sends every login. Our base needs none."""
    url = f"{api.base_url}/v{api.api_version}/build"
    headers = {"Content-Type": "application/x-tar"}
    with api.post(url, params=query, data=context, headers=headers, stream=True) as response:
        if not response.ok:
            raise APIError("", explanation=one_line(response.text.strip(), 500))
        yield from map(json.loads, filter(None, response.iter_lines()))


def error_in(report: Json) -> str | None:
    """Of one line of a pull's or a build's progress. Newer engines may leave `error` out."""
    error: str | None = (report.get("errorDetail") or {}).get("message") or report.get("error")
    return error
