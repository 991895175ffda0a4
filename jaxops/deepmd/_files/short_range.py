"""The short-range table in a model file, which holds it beside the net's model."""

from dataclasses import asdict
from pathlib import Path

import numpy as np

from jaxops.deepmd._errors import InputError
from jaxops.deepmd._models import stored_nets
from jaxops.deepmd._models.model import Architecture, Model
from jaxops.deepmd._models.network import Statistics, Tree
from jaxops.deepmd._models.short_range import (
    DEFAULT_ALPHA,
    ShortRange,
    is_zbl,
    load_pair_table,
    spline_of,
)


def read_mixing(settings: Tree) -> ShortRange:
    alpha = settings.get("smin_alpha")
    limits = float(settings["sw_rmin"]), float(settings["sw_rmax"])
    return ShortRange(*limits, DEFAULT_ALPHA if alpha is None else float(alpha))


def read_table(tree: Tree, a: Architecture) -> Statistics:
    """From the branch of type "pairtab"."""
    if (tree["rcut"], np.sum(tree["sel"])) != (a.rcut, sum(a.descriptor.sel)):
        raise InputError("a short-range table with its own rcut or sel is not supported")
    tab = tree["tab"]
    shape = int(tab["nspline"]) + 1, 1 + a.ntypes * (a.ntypes + 1) // 2
    table = stored_nets.read_array(tab["@variables"], "vdata", shape, "the short-range table")
    if not table[1, 0] > table[0, 0]:
        raise InputError("r in the short-range table must rise")
    return {"pair_table": table.astype(float), "table_end": np.array(float(tab["rmax"]))}


def find_dropped_table(script: Tree, a: Architecture, folder: Path) -> Statistics:
    """deepmd-kit's conversion from TensorFlow keeps only the name of the table's file."""
    name = str(script["use_srtab"])
    places = [name] if is_zbl(name) else [folder / name, folder / Path(name).name, Path(name)]
    for place in places:
        if is_zbl(name) or Path(place).is_file():
            return load_pair_table(str(place), a.type_map, a.ntypes, a.rcut, script["sw_rmax"])
    raise InputError(
        f"model_def_script.use_srtab is {name!r}, but the conversion to this file dropped that "
        "table, and the model would be wrong without it. Put the table beside the model"
    )


def with_table(model: Model, net: Tree, common: Tree) -> Tree:
    """The tree of a model that mixes `net` with its table. `common` has every model's keys."""
    a, table = model.architecture, model.statistics["pair_table"]
    assert a.short_range is not None
    start, spacing, pieces = table[0, 0], table[1, 0] - table[0, 0], len(table) - 1
    columns = np.zeros((a.ntypes, a.ntypes), int)
    columns[np.triu_indices(a.ntypes)] = np.arange(table.shape[1] - 1)
    tab = {
        "@class": "PairTab",
        "@version": 1,
        "rmin": float(start),
        "rmax": float(model.statistics["table_end"]),
        "hh": float(spacing),
        "ntypes": a.ntypes,
        "rcut": a.rcut,
        "nspline": pieces,
        "@variables": {
            "vdata": table,
            "tab_info": np.array([start, spacing, pieces, a.ntypes], float),
            "tab_data": spline_of(table)[np.maximum(columns, columns.T)].ravel(),
        },
    }
    pair_model = common | {
        "type": "pairtab",
        "tab": tab,
        "rcut": a.rcut,
        "sel": sum(a.descriptor.sel),
    }
    return {"type": "zbl", "models": [net, pair_model], "weights": "mean", **asdict(a.short_range)}
