"""Training: from a parsed input to a trained model."""
