"""Which of the user's files go in, and which changes are held back on the way out."""
