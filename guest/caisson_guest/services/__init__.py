"""The methods that the vmm calls."""
