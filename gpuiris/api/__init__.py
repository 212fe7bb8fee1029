"""The library's verbs, one to a module, and job files."""
