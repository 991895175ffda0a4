"""What an se_a model consists of."""
