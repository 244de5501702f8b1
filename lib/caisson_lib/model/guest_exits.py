"""How a worker's reason for a lost VM begins if the guest itself asked to stop."""

POWERED_OFF = "its guest powered off"
REBOOTED = "its guest rebooted"
