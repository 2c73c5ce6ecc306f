"""From a program's noisy runs to a tolerance, and judging outputs by it."""
