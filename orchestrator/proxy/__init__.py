"""The HTTP proxy through which a sandbox with no network device reaches the allowed hosts."""
