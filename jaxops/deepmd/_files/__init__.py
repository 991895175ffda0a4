"""Models in deepmd-kit's portable formats, .dp and .yaml."""
