"""What the gateway gets from the vault and gives to it."""
