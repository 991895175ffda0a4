"""What any long job needs: safe writes, the cache of compiled programs, and JAX's settings."""
