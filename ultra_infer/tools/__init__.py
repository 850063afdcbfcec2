"""What the commands do with a deployment: bench, tune, export, inspect and batch."""
