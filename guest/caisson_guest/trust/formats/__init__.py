"""The files that hold roots, as pure functions of their bytes. A certificate is its DER."""
