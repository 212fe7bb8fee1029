"""A de-duplication of the whole gallery."""
