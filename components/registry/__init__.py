"""Versioned releases in a serving directory."""
