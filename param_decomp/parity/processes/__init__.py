"""Child processes: their environment, their link to the parent, and their end."""
