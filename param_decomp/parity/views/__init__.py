"""Terminal and HTML forms of a report."""
