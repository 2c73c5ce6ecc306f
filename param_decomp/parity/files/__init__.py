"""Array files and the pin format."""
