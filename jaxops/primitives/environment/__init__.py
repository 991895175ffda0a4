"""DeePMD's operators on the environment of each atom, and the neighbour search behind them."""
