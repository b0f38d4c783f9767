"""Reads the user's git checkout without running anything that it names."""
