"""How often the search finds a fault that ordinary inputs hide, and how often it fails correct code."""
