"""Decides on a batch of applicants before any of them is enrolled."""
