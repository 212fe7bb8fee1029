"""Runs a search: settings, threshold, tasks, checkpoints and runners."""
