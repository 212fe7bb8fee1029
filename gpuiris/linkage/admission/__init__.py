"""Decides on applications, and enrols those who are clear."""
