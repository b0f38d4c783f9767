"""Which model requests may go to the provider, and the most that each can cost."""
