"""Networks that propose starting points."""
