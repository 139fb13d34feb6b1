"""Labels: parsing them, aligning them with a table's rows, and checking the result."""
