"""Reports: one HTML page for a run, or for a batch, that runs nothing and loads nothing."""
