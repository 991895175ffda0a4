"""Training of se_a models: from a parsed input to a trained model."""
