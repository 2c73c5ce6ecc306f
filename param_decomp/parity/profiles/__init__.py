"""What a profile is, and running tests under one."""
