"""Turn options into the library's objects."""

import csv
from argparse import Namespace

from pplci.api.model import Model
from pplci.dataset.dataset import Dataset
from pplci.dataset.reading import read
from pplci.errors import PplciError
from pplci.model.options import ModelOptions, NoiseLike
from pplci.simulation.interventions import Do, DoValues


def read_data(options: Namespace) -> Dataset:
    """Read the files that the options name, as they say."""
    targets = {
        label: parse_names([text.replace(";", ",")])
        for label, text in _parse_assignments(options.target, "--target").items()
    }
    if options.mask and options.intervention:
        raise PplciError("Give either --intervention or --mask.")
    if options.soft and options.no_soft:
        raise PplciError("Give either --soft or --no-soft. The conditions that --soft does not name are hard.")
    if options.library_size and options.no_library_size:
        raise PplciError("Give either --library-size or --no-library-size.")
    # A bare --log is stored as True, and means every column.
    log_all = True in (options.log or ())
    # One use of --covariates may be a formula, which only the table's header can tell from a list.
    covariates = options.covariates[0] if len(options.covariates or ()) == 1 else parse_names(options.covariates)
    return read(
        options.data,
        intervention=_parse_assignments(options.mask, "--mask") or options.intervention,
        targets=targets or None,
        variables=parse_names(options.variables),
        exclude=parse_names(options.exclude),
        log=log_all or parse_names(options.log),
        soft=False if options.no_soft else True in (options.soft or ()) or options.soft,
        unmeasured_targets=options.unmeasured_targets,
        covariates=covariates,
        categorical=parse_names(options.categorical),
        cluster=options.cluster,
        time=options.time,
        weights=options.weights,
        frequency_weights=options.frequency_weights,
        library_size=False if options.no_library_size else options.library_size,
        guide=options.guide,
        missing=options.missing,
        missing_codes=_parse_values_by_column(options.missing_codes),
        real_values=options.real_values == ["all"] or _parse_values_by_column(options.real_values),
        sheet=options.sheet,
        decimal=options.decimal,
        delimiter=options.delimiter,
        encoding=options.encoding,
    )


def build_model(options: Namespace) -> Model:
    """The model file, if there is one, with whatever the other options add or change."""
    model = Model.load(options.model, options.causes_in) if options.model else Model()
    return apply_model_options(model, options)


def apply_model_options(model: Model, options: Namespace) -> Model:
    """Required and forbidden edges add to the model's. Every other option replaces its value."""
    changes: ModelOptions = {}
    if options.graph is not None:
        changes["graph"] = options.graph
    if options.tier:
        changes["tiers"] = [parse_names([tier]) or [] for tier in options.tier]
    if options.required:
        changes["required"] = [*model.required, *options.required]
    if options.forbidden:
        changes["forbidden"] = [*model.forbidden, *options.forbidden]
    if options.confounding is not None:
        changes["confounding"] = options.confounding
    if options.variances is not None:
        changes["variances"] = options.variances
    if options.no_intercept:
        changes["intercept"] = False
    if options.noise is not None:
        changes["noise"] = _parse_noise(options.noise, model)
    return model.replace(**changes) if changes else model


def _parse_noise(texts: list[str], model: Model) -> NoiseLike:
    """From one FAMILY for all variables, or from texts of the form NAME=FAMILY, which add to the model's."""
    if len(texts) == 1 and "=" not in texts[0]:
        return texts[0]
    declared = model.replace_families({}).noise
    return {**(declared if isinstance(declared, dict) else {}), **_parse_assignments(texts, "--noise")}


def parse_intervention(text: str) -> Do:
    """From the TARGETS:ROWS of --do. A target without a value gets standard normal ones."""
    targets, _, rows = text.rpartition(":")
    if not targets or not rows.isdecimal():
        raise PplciError(f"--do takes TARGETS:ROWS, such as dose:200 or 'dose=2;age=50~10:200', not {text!r}.")
    values = parse_do_values([target if "=" in target else f"{target}=0~1" for target in targets.split(";")], "--do")
    distributions = values.values()
    return Do(
        list(values),
        int(rows),
        mean=[distribution.mean for distribution in distributions],
        sd=[distribution.sd for distribution in distributions],
    )


def parse_do_values(texts: list[str] | None, option: str = "--values") -> dict[str, DoValues]:
    """From texts of the form NAME=VALUE or NAME=MEAN~SD."""
    return {name: _parse_mean_and_sd(text) for name, text in _parse_assignments(texts, option).items()}


def parse_limits(texts: list[str] | None) -> dict[str, tuple[float, float]]:
    """From texts of the form NAME=LOW,HIGH."""
    limits = {}
    for name, text in _parse_assignments(texts, "--limits").items():
        try:
            low, high = map(float, text.split(","))
        except ValueError as error:
            raise PplciError(f"--limits takes NAME=LOW,HIGH, such as lamp=0,255, not {text!r}.") from error
        limits[name] = low, high
    return limits


def parse_names(lists: list[str] | None) -> list[str] | None:
    """The names in all uses of an option. They are separated as in CSV, so that a quoted name may hold a comma."""
    if lists is None:
        return None
    # A list that comes from a file, as in "$(cat genes.txt)", has a name on each line.
    lines = (line for text in lists for line in text.splitlines())
    return [name for row in csv.reader(lines, skipinitialspace=True) for name in row if name]


def _parse_values_by_column(texts: list[str] | None) -> dict[str, list[str]]:
    """From all uses of an option that takes VALUES or COLUMN=VALUES. The key "*" stands for every column."""
    by_column: dict[str, list[str]] = {}
    for text in texts or ():
        column, _, values = text.rpartition("=")
        by_column.setdefault(column or "*", []).extend(parse_names([values]) or ())
    return by_column


def _parse_assignments(texts: list[str] | None, option: str) -> dict[str, str]:
    """From all uses of an option that takes LEFT=RIGHT."""
    assignments = {}
    for text in texts or ():
        left, equals_sign, right = text.rpartition("=")
        if not equals_sign:
            raise PplciError(f"{option} takes the form LEFT=RIGHT, but {text!r} has no equals sign.")
        if left in assignments:
            raise PplciError(f"{option} gives the same name twice. Give each once.")
        assignments[left] = right
    return assignments


def _parse_mean_and_sd(text: str) -> DoValues:
    mean, _, sd = text.partition("~")
    try:
        return DoValues(float(mean), float(sd or 0))
    except ValueError as error:
        raise PplciError(f"A do-value is a number, or MEAN~SD, not {text!r}.") from error
