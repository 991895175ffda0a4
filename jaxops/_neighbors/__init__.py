"""The neighbour search in compiled code.

`planned` has static capacities and serves the DeePMD models. `unplanned` has none, and serves
``prod_env_mat_a``, which cannot ask for a second call.
"""
