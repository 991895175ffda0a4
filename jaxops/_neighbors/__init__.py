"""The neighbour search in compiled code, for ``prod_env_mat_a`` and the DeePMD models alike."""
