"""Templates, scores, records, errors, files, threads and progress: what every layer uses."""
