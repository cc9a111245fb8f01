"""Near-duplicate search. The entry point is `search.find_duplicate_pairs`."""
