"""What we know of each operation. `table.py` has a row for each, and the others hold the rows' methods."""
