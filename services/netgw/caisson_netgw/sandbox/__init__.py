"""The guest's DNS: stand-in addresses for allowed names. No query is forwarded."""
