"""From outputs and a standard to a verdict. Nothing here calls users' code, records or raises it."""
