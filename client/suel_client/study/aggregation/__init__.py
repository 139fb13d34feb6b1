"""Answer a fit's queries over all sites, exactly or with noise."""
