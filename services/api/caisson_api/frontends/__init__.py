"""One for each protocol that clients speak. None imports another."""
