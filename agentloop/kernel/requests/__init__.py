"""Construction of provider requests from the state, within the limits of one model."""
