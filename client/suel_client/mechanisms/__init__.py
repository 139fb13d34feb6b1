"""Privacy mechanisms: the noise, limits and disclosures of private and of exact studies."""
