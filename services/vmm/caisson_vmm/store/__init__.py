"""The store: files as compressed, encrypted chunks of pages."""
