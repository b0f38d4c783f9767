"""Settings: their models, and the files and variables that they come from.

The models of the sections are pure, so that guard/ can import them. Only this file, `root`,
`sources` and `paths` touch the host.
"""

import logging

from orchestrator.config import spelling
from orchestrator.config.root import SandboxConfig

__all__ = ["SandboxConfig"]

spelling.on_warning(logging.getLogger(spelling.__name__).warning)
