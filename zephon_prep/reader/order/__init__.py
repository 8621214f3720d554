"""The training order, as pure functions of counts and sizes. Nothing here does I/O."""
