"""What the vmm needs of Linux: jails, cgroups, sparse files and free space."""
