"""What the gateway keeps for one sandbox: its policy, fake IPs and activity."""
