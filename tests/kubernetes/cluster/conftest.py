"""These tests need the cluster of scripts/test-kubernetes, and have only the shipped role."""

import asyncio
from contextlib import AsyncExitStack, aclosing

import pytest

from orchestrator.backends import launch
from orchestrator.backends.base import Launch
from orchestrator.backends.kubernetes import faults
from orchestrator.backends.kubernetes.api import Api
from orchestrator.config import SandboxConfig
from orchestrator.config.kubernetes import KubernetesSettings
from orchestrator.wire.guest import BOOT_COMMAND, Guest
from tests.support.blocks import in_own_task


class Cluster:
    def __init__(self, stack):
        self._stack, self._blocks = stack, {}

    async def api(self, namespace="orchestrator"):
        api = await Api.connect(KubernetesSettings(namespace=namespace))
        return await self._stack.enter_async_context(aclosing(api))

    async def launch(self, command=BOOT_COMMAND, lifetime=600, **settings):
        return await self._enter(launch(SandboxConfig.load(**settings), Launch(command, lifetime)))

    async def _enter(self, block):
        stack = await self._stack.enter_async_context(AsyncExitStack())
        thing = await stack.enter_async_context(in_own_task(block))
        self._blocks[thing] = stack
        return thing

    async def leave(self, pod):
        await self._blocks[pod].aclose()

    async def boot(self, **settings):
        pod = await self.launch(**settings)
        return pod, await self._enter(Guest.boot(pod.pipe, SandboxConfig().limits, lifetime=600))

    async def names(self, namespace):
        return [pod["metadata"]["name"] for pod in await (await self.api(namespace)).ours()]

    async def ended(self, container):
        """The pod's record, once the kubelet has said that nothing runs in it."""
        namespace, name = container.split("/")
        api = await self.api(namespace)
        async with asyncio.timeout(90), aclosing(api.follow(name)) as changes:
            async for pod in changes:
                if pod["status"]["phase"] in ("Succeeded", "Failed") and not faults.running(pod):
                    return pod
        raise AssertionError("unreachable: `follow` ends by giving None")

    @staticmethod
    async def sh(guest, script):
        return await (await guest.spawn(["sh", "-c", script])).communicate(limit=2**20)


@pytest.fixture
async def cluster():
    async with AsyncExitStack() as stack:
        yield Cluster(stack)
