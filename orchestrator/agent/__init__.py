"""The Claude Code process: what it is started with, the session around its gate, its history."""
