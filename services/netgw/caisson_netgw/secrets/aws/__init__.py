"""AWS Signature Version 4: signs again what a guest signed with a placeholder."""
