"""Users' templates: their names, their records and their builds."""
