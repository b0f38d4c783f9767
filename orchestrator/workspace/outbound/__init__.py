"""What comes back: the sandbox's files are looked at, checked and saved."""
