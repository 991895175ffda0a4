"""JSON and YAML documents, and their sections checked against tables of keys."""
