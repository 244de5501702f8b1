"""An installation's processes, files and ports, and the supervisor that runs them."""
