"""The isolation that a sandbox must have, and whether an engine really applied it."""
