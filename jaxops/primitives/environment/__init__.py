"""DeePMD's operators on the environment of each atom, and the neighbour search behind them."""

from jaxops.primitives.environment.env_mat import prod_env_mat_a
from jaxops.primitives.environment.force import prod_force_se_a
from jaxops.primitives.environment.virial import prod_virial_se_a

__all__ = ["prod_env_mat_a", "prod_force_se_a", "prod_virial_se_a"]
