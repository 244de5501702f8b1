"""Create to first output, in microsandbox and in Caisson on Firecracker. CI does not run it."""
