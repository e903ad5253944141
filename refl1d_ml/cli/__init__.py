"""The refl1d-ml command."""
