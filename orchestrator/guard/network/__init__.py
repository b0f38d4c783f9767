"""Which destinations the proxy may reach."""
