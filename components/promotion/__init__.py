"""From a scored candidate to a deployed release, and the cleanup of what is no longer needed."""
