"""What a check costs, in first calls of its two programs."""
