"""Every decision that a promise in docs/security.md rests on. Nothing here does I/O."""
