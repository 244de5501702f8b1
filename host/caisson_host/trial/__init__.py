"""`caisson doctor --trial`: a real sandbox, in an installation that is thrown away afterwards."""
