"""The gateway and the vault, tried from real guests, on a network with no way out."""
