"""What E2B's daemon serves inside a sandbox: commands, terminals, files and watches."""
