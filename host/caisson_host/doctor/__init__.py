"""The checks of `caisson doctor`."""
