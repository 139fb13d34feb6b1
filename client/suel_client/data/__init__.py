"""A site's input and output data: its table, IDs, terms file and outcome."""
