"""A model as the tree of dictionaries that deepmd-kit stores.

deepmd-kit hands these keys to its constructors, so none may be added or left out below "model".
"""

from dataclasses import replace

import numpy as np

from jaxops.deepmd._descriptors import DESCRIPTORS
from jaxops.deepmd._files.conventions import to_backend
from jaxops.deepmd._files.kinds import kind_of
from jaxops.deepmd._files.short_range import with_table
from jaxops.deepmd._fittings import FITTINGS
from jaxops.deepmd._models.model import Architecture, Model
from jaxops.deepmd._models.network import Tree

# Under deepmd-kit's own key, `dp compress` would ignore its training script after a conversion,
# and then fail for want of one.
DISTANCE_KEY = "jaxops_min_nbor_dist"


def serialize(model: Model) -> Tree:
    """The tree, with a NumPy array or None at each entry of its "@variables" dictionaries."""
    a, script = model.architecture, model.model_def_script
    descriptor = kind_of(DESCRIPTORS, a.descriptor).stored
    fitting = kind_of(FITTINGS, a.fitting).stored
    model, backend = to_backend(model)
    # The fitting's own bias lies inside the mixture with a table. Only TensorFlow needs it there.
    inner_bias = model.statistics.get("table_shift", model.bias * (not a.descriptor.mixes_types))
    inner = replace(model, statistics=model.statistics | {"bias": inner_bias})
    parts = {"descriptor": descriptor.to_tree(model), "fitting": fitting.to_tree(inner)}
    stored: Tree = {"type": "standard", **parts}
    if a.short_range:
        stored = with_table(model, _common_keys(a) | stored, _common_keys(a))
    whole = _common_keys(a) | stored
    whole["atom_exclude_types"] = list(a.atom_exclude_types)
    whole["pair_exclude_types"] = [list(pair) for pair in a.pair_exclude_types]
    whole["@variables"]["out_bias"][0, :, 0] = model.bias - inner.bias
    tree: Tree = {
        "backend": backend,
        "model": whole,
        # The input's "model" section, with what it left open (such as sel: auto) filled in.
        "model_def_script": {
            **script,
            **({"type_map": list(a.type_map)} if a.type_map else {}),
            "descriptor": {**script.get("descriptor", {}), **descriptor.settings(model)},
            "fitting_net": {**script.get("fitting_net", {}), **fitting.settings(model)},
        },
    }
    if model.min_nbor_dist is not None and np.isfinite(model.min_nbor_dist):
        tree[DISTANCE_KEY] = float(model.min_nbor_dist)
    return tree


def _common_keys(a: Architecture) -> Tree:
    """What a model of any type has, for one without exclusions or a bias."""
    return {
        "@class": "Model",
        "@version": 2,
        "type_map": list(a.type_map),
        "atom_exclude_types": [],
        "pair_exclude_types": [],
        "rcond": None,
        "preset_out_bias": None,
        "@variables": {
            "out_bias": np.zeros((1, a.ntypes, 1)),
            "out_std": np.ones((1, a.ntypes, 1)),
        },
    }
