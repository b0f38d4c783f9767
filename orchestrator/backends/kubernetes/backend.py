"""The Kubernetes back end, as the rest of the program sees it."""

from contextlib import AbstractAsyncContextManager, aclosing
from datetime import datetime

from orchestrator.backends import ownership
from orchestrator.backends.base import Backend, Container, Layer
from orchestrator.backends.kubernetes import pod
from orchestrator.backends.kubernetes.api import Api
from orchestrator.guard.isolation.wanted import Json, Wanted


class KubernetesBackend(Backend):
    """A cluster shows its image and runtime only by starting a pod, so `examine` has nothing."""

    def launch(
        self, wanted: Wanted, layer: Layer | None = None
    ) -> AbstractAsyncContextManager[Container]:
        return pod.launch(wanted, self.config.kubernetes)

    async def collect(self, dry_run: bool) -> list[str]:
        lines = []
        async with aclosing(await Api.connect(self.config.kubernetes)) as api:
            now = await api.now()
            for record in await api.ours():
                if reason := why_rubbish(record, now):
                    name = record["metadata"]["name"]
                    if not dry_run:
                        await api.delete(name)
                    lines.append(f"pod {name}: {reason}")
        return lines

    def left_to_others(self) -> dict[str, str]:
        walls = {
            "network": "which the pod's start-up check found closed to the cluster's API and DNS; "
            "the rest is up to NetworkPolicy",
            "process limit": "a pod cannot ask for one; set podPidsLimit on nodes",
        }
        if self.config.workspace.storage == "disk":
            walls["disk limit"] = "the kubelet evicts a pod some time after it is passed"
        return walls

    def seccomp_mend(self) -> str:
        return "Copy seccomp/default-*.json to the nodes and set kubernetes.seccomp_profile."


def why_rubbish(record: Json, now: datetime) -> str | None:
    # The record of an ended pod stays until someone deletes it, and its owner may be anywhere.
    if record["status"].get("phase") in ("Succeeded", "Failed"):
        return "it has ended"
    metadata = record["metadata"]
    age = now - datetime.fromisoformat(metadata["creationTimestamp"])
    return ownership.why_rubbish(metadata.get("annotations", {}), age.total_seconds())


BACKEND = KubernetesBackend
