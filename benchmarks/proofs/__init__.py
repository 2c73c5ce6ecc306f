"""How many correct rewrites are proved, and that no bug is."""
