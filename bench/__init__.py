"""Benchmarks. Run each as a module from the project's root: `python -m bench.search`."""
