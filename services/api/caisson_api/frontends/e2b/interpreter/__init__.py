"""What E2B's code interpreter serves on port 49999."""
