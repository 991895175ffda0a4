"""A model's energies, forces and virials as compiled code, for training and inference alike."""
