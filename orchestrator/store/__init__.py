"""Content and saves on the host's disk, which records and workspaces both build on."""
