"""Starts containers that the product would refuse to start. Only tests can: there is no setting."""

from orchestrator.backends.docker import container
from orchestrator.guard.isolation import hardening


def weaken(monkeypatch, *, config=None, **host_config):
    """Change what every later launch asks of the engine, and blind its start-up check."""
    request = hardening.request

    def weaker(*arguments, **options):
        asked = request(*arguments, **options)
        for section, changes in [(asked, config or {}), (asked["HostConfig"], host_config)]:
            for key, change in changes.items():
                section[key] = change(section[key]) if callable(change) else change
        return asked

    monkeypatch.setattr(hardening, "request", weaker)
    monkeypatch.setattr(container, "weaknesses", lambda *_: [])


UNCONFINED = {"SecurityOpt": ["no-new-privileges", "seccomp=unconfined"]}
