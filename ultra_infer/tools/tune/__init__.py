"""Finding the fastest deployment whose answers stay within an error budget."""
