"""A volume's contents. The host never reads a guest's file system, so a VM always does."""
