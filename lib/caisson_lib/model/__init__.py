"""Rules that several services must apply alike. No I/O."""
