"""A run or a batch as it is shown: in a few lines, or as a page that runs and loads nothing."""
