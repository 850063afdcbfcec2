"""What a backend implements, and the options that it is given."""
