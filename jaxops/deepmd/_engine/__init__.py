"""The one compiled path from positions to forces, for training and inference alike."""
