"""What surrounds a project's files in a sandbox: variables, cached set-up and services."""
