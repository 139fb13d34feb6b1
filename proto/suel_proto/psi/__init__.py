"""Private set intersection and union: matching IDs across sites without revealing them."""
