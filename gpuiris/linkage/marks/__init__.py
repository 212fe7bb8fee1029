"""Reviewers' marks: their tables, whom they are about, and what they come to."""
