"""What the host keeps of a conversation, so that it outlives its container."""
