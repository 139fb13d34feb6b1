"""The binary model: fitting it from Moments, scoring rows with it, and summarizing it."""
