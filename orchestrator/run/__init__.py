"""One run: a container, its guards and its record."""
