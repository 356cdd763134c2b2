"""One module for each library. Only a contender's own process imports it."""
