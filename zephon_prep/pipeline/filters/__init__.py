"""--where, --set and --drop: what the driver resolves and the operators evaluate."""
