"""Opens pull requests on GitHub and merge requests on GitLab. Every call blocks."""

from orchestrator.forge.choice import forge_of
from orchestrator.forge.proposals import Forge, Opened, Proposal

__all__ = ["Forge", "Opened", "Proposal", "forge_of"]
