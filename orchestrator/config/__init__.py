"""Settings: their models, and the files and variables that they come from.

The models of the sections are pure, so that guard/ can import them. Only this file, `root`,
`sources` and `paths` touch the host.
"""

import logging
from typing import TYPE_CHECKING, Any

from orchestrator.config import spelling

if TYPE_CHECKING:
    from orchestrator.config.root import SandboxConfig
else:

    def __getattr__(name: str) -> Any:
        """Loaded on first use, so that one section can be imported without all the others."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from orchestrator.config.root import SandboxConfig

        return SandboxConfig


__all__ = ["SandboxConfig"]

spelling.on_warning(logging.getLogger(spelling.__name__).warning)
