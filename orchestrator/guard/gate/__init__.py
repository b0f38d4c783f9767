"""Which requests from the container reach the program, and when a host tool may run."""
