"""For each kind of model folder that another tool writes, a module whose `recognise` reads it."""
