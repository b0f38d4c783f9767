"""Reads a project's own files for settings, when the user asks for that by name."""
