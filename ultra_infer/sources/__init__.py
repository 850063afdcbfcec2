"""Where models come from, and the config files that other tools write beside them."""
