"""Speed, as ratios between two pieces of work timed in one run."""
