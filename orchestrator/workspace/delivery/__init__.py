"""Saved changes become a patch, a branch, or edits in the user's folder."""
