"""What goes in: the user's folder is chosen from, stored once, and sent."""
