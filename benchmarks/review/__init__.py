"""`parity review` on the tests that libraries ship, beside a plain run of them."""
