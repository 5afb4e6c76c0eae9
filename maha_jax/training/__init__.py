"""The training state, the pure step, and the loop around it."""
