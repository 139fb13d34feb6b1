"""Joint scores: each site's part of a row, its noise, and their sum on shares."""
