"""Offline pages for the people who decide on suspected duplicates."""
