"""Finding a project's generators, and bringing their pins up to date."""
