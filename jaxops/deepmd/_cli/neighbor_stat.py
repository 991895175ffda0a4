"""``jaxops-dp neighbor-stat``: report the ``sel`` that some data needs."""

import math
from argparse import Namespace

from jaxops.deepmd._cli.messages import show_results
from jaxops.deepmd._data import find_systems
from jaxops.deepmd._engine.survey import combined, survey_each
from jaxops.deepmd._errors import InputError
from jaxops.deepmd._models.pairs import auto_sel


def run(options: Namespace) -> int:
    if options.type_map and len(set(options.type_map)) < len(options.type_map):
        raise InputError(f"--type-map is {options.type_map}, but its names must all differ")
    systems = find_systems(options.system, options.type_map, labels=())
    survey = combined(survey_each(systems, options.rcut))
    closest, counts = survey.min_distance, survey.neighbors
    most = [counts.total] if options.mixed_type else list(counts.by_type)
    show_results(
        f"type_map: {list(systems[0].type_map)}",
        "min_nbor_dist: " + (f"{closest:f}" if math.isfinite(closest) else "beyond the cutoff"),
        f"max_nbor_size: {most}",
        f'sel with the margin of "auto": {list(auto_sel(most))}',
    )
    return 0
