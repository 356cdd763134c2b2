"""How `map` proves that a function treats each row alone, and then skips the spare rows.

`recording` watches one real call, and `graph` follows the row axis through what it sees, by the
rules in `axes`. `program` rewrites the graph for any number of rows, which `chunks` then runs.
"""
