"""Translates what a program asks of the binary on the host into the same for the container."""
