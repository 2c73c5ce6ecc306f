"""Running a program in some arithmetic, by the rule of each operation."""
