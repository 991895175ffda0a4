"""Models in LAMMPS, through its ML-IAP package."""
