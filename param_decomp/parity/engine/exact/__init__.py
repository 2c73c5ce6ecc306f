"""The exact arithmetic: programs run on residues modulo a prime, where nothing rounds."""
