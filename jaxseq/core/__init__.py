"""What every layer shares: checks, loops, custom gradients, dropout and the choice of back end."""
