"""The audit log, and the transaction that ties each change to its record."""
