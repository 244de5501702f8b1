"""`caisson mcp`: sandboxes as tools for a model. It needs the `mcp` extra."""
