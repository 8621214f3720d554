"""The plan of a build, its stages, and the tasks that they run."""
