"""DeePMD se_a potentials: training, model files and inference."""
