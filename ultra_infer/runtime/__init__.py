"""Running one graph or several, on a backend that is named or chosen."""
