"""The rows of the race on a GPU, and a check of their programs that needs no GPU."""
