"""What an accelerator, real or simulated, gives to a verdict: a wider standard, or other outputs."""
