"""Starts containers that the product would refuse to start. Only tests can: there is no setting."""

from orchestrator.guard.isolation import docker_check, docker_request
from orchestrator.guard.verdict import ALLOW


def weaken(monkeypatch, *, config=None, **host_config):
    """Change what every later launch asks of the engine, and blind its start-up check."""
    request = docker_request.request

    def weaker(*arguments, **options):
        asked = request(*arguments, **options)
        for section, changes in [(asked, config or {}), (asked["HostConfig"], host_config)]:
            for key, change in changes.items():
                section[key] = change(section[key]) if callable(change) else change
        return asked

    monkeypatch.setattr(docker_request, "request", weaker)
    monkeypatch.setattr(docker_check, "judge", lambda *_: ALLOW)


UNCONFINED = {"SecurityOpt": ["no-new-privileges", "seccomp=unconfined"]}
