"""The gateway's root in the forms that a guest needs. Its agent adds them to the template's."""
