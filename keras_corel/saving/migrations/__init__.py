"""Code that only files and pickles of formats 1 to 3 need."""
