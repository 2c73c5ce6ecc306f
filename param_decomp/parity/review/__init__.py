"""`parity review`: the assertions of an unchanged test suite, held against measured rounding."""
