"""The models: each part's keys, mathematics and branch of a model file, in one module."""
