"""The promotion gate: compares the predictions of a candidate and the champion, and returns a verdict."""
