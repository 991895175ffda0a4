"""DeePMD's operators on the environment of each atom."""
