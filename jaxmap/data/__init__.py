"""The user's arrays and tables, checked and arranged into batches of problems."""
