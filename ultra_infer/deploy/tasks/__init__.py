"""For each task, a module of its name whose `build(plan)` makes it from a deployment."""
