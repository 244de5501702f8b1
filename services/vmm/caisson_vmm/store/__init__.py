"""The snapshot store: files as compressed, content-addressed chunks of pages."""
