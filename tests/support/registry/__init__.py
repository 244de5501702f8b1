"""A real registry, and images for it that are assembled from Debian's packages."""
