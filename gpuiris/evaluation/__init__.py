"""Measures what an index saves and what it costs, on labelled templates."""
