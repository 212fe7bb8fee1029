"""Templates in, tables out."""
