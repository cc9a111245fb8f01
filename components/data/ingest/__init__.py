"""Decodes every image of a data set once, into shards that the later steps read."""
