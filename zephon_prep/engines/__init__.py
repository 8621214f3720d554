"""Run tasks in local processes or on Ray, under one retry policy."""
