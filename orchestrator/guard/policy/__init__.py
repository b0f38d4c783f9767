"""The configured rules for tool calls, and the secrets to cut from what is recorded."""
