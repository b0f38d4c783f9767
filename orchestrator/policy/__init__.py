"""What surrounds guard/policy: the decision service, warnings, and rules for built-in tools."""
