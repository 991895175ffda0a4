"""``jaxops-dp model-devi``: how far a committee of models disagrees on each frame."""

from argparse import Namespace

from jaxops.deepmd._cli.accuracy import label_keys
from jaxops.deepmd._cli.messages import log
from jaxops.deepmd._data import System, find_systems, system_groups
from jaxops.deepmd._engine.parameters import check_parameters
from jaxops.deepmd._errors import InputError
from jaxops.deepmd._inference.model_devi import Columns, Committee, as_lines, check_appendable
from jaxops.deepmd._models.fitting import parameter_names
from jaxops.deepmd._runtime.outputs import write_text
from jaxops.deepmd._runtime.settings import own_settings

_LABELS = ("energy", "force", "virial")


@own_settings()
def run(options: Namespace) -> int:
    columns = Columns(options.real_error, options.atomic, options.relative, options.relative_v)
    check_appendable(options.output)
    committee = Committee(options.models, exact=options.exact)
    fitting = committee.architecture.fitting
    systems = find_systems(
        options.system,
        committee.architecture.type_map,
        ntypes=committee.architecture.ntypes,
        labels={*_LABELS * options.real_error, *parameter_names(fitting)},
        label_keys=label_keys(options.label_keys),
    )
    check_parameters(fitting, systems)
    if options.real_error:
        _check_labels(systems)
    has_rows = options.output.is_file() and options.output.stat().st_size > 0
    total = 0
    for system in system_groups(systems):
        text, done = columns.heading(system.name), 0
        for frames in system.chunks():
            steps = (options.frequency * index for index in range(done, done + len(frames)))
            text += as_lines(steps, committee.rows(frames, columns))
            write_text(options.output, text, append=True)
            text, done = "", done + len(frames)
        total += done
    verb = "appended" if has_rows else "wrote"
    log.info("%s the deviations of %d frames to %s", verb, total, options.output)
    return 0


def _check_labels(systems: list[System]) -> None:
    sets = [frame_set for system in systems for frame_set in system.sets]
    for frame_set in sets:
        if frame_set.labels.isdisjoint(_LABELS):
            raise InputError(f"--real_error compares with labels, but {frame_set.name} has none")
    for label in _LABELS:
        if lacking := [frame_set.name for frame_set in sets if label not in frame_set.labels]:
            others = f" and {len(lacking) - 1} more" * (len(lacking) > 1)
            log.warning("no %s labels in %s%s: those columns are nan", label, lacking[0], others)
