"""The earlier model or checkpoint that a run is asked to start from."""

from dataclasses import dataclass
from pathlib import Path

from jaxops.deepmd._errors import InputError

_NEW_FITTING = "RANDOM"


@dataclass(frozen=True)
class Source:
    """At most one of the three paths is given. With none, the run makes a new model."""

    restart: Path | None = None
    init_model: Path | None = None
    finetune: Path | None = None
    use_pretrain_script: bool = False
    model_branch: str | None = None

    def __post_init__(self) -> None:
        given = [name for name in ("restart", "init_model", "finetune") if getattr(self, name)]
        if len(given) > 1:
            raise InputError(f"train takes {given[0]} or {given[1]}, but both were given")
        if self.use_pretrain_script and not given:
            raise InputError(
                "--use-pretrain-script needs a model: give --finetune, --init-model or --restart"
            )
        if self.model_branch and self.model_branch != _NEW_FITTING:
            raise InputError(
                f"--model-branch is {self.model_branch!r}, but the only branch is {_NEW_FITTING}, "
                "a new fitting net: multi-task models are not supported"
            )
        if self.model_branch and not self.finetune:
            raise InputError("--model-branch applies only to --finetune")

    @property
    def path(self) -> Path | None:
        return self.restart or self.init_model or self.finetune

    @property
    def has_new_fitting(self) -> bool:
        return self.model_branch == _NEW_FITTING
