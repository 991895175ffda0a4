"""`DeepPot`, and the host's work around each compiled call."""
