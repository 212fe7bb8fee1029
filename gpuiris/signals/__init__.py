"""Makes templates: encoders for iris images, and synthetic templates."""
