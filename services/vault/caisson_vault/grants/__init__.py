"""What each sandbox may reach and use, as gateways are told it."""
