"""The environments of emulated and `PACKAGE==VERSION` profiles, which uv and apt build."""
