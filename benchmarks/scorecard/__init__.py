"""The stored verdict, share and line of every benchmark check, and what a change has moved among them."""
