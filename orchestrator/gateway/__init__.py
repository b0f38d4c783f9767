"""The model gateway: the container's only way to the model, and the holder of the real key."""
