"""What each command calls."""

import logging
import tomllib
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypedDict

import pplci
from pplci.cli.inputs import (
    apply_model_options,
    build_model,
    parse_do_values,
    parse_intervention,
    parse_limits,
    parse_names,
    read_data,
)
from pplci.cli.outputs import print_message, require_safe_outputs, write_output, write_output_table, write_result
from pplci.cli.views import Discoveries, GuideEffects
from pplci.errors import PplciError
from pplci.numerics.kernel import set_compilation_callback
from pplci.progress import show_progress
from pplci.results.pairs import validate_fdr


def run(options: Namespace) -> None:
    """Carry out the command that was parsed."""
    # PyTensor warns if it finds no C compiler, which no command needs.
    logging.getLogger("pytensor.configdefaults").setLevel(logging.ERROR)
    # A study's output is a directory, which it checks itself.
    if options.command != "study":
        require_safe_outputs(options)
    with _report_slow_steps(), show_progress(f"pplci {options.command}"):
        _COMMANDS[options.command](options)


class _StatusHandler(logging.Handler):
    """The library logs when it starts something slow. That replaces the compilation message."""

    def emit(self, record: logging.LogRecord) -> None:
        set_compilation_callback(None)
        print_message(f"pplci: {record.getMessage()}")


@contextmanager
def _report_slow_steps() -> Iterator[None]:
    logger, handler = logging.getLogger("pplci"), _StatusHandler()
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    set_compilation_callback(
        lambda: print_message("pplci: compiling numerical kernels. This takes a few seconds, once; they are cached.")
    )
    try:
        yield
    finally:
        set_compilation_callback(None)
        logger.removeHandler(handler)
        logger.setLevel(level)


class _QuestionOptions(TypedDict):
    alpha: float
    random_seed: int
    contrast: Any


def _get_question_options(options: Namespace) -> _QuestionOptions:
    return {"alpha": options.alpha, "random_seed": options.random_seed, "contrast": options.contrast}


def _get_query_options(options: Namespace) -> dict[str, Any]:
    """The options of the commands that take several causes, or mediators."""
    query = {**_get_question_options(options), "mediators": parse_names(options.mediators), "path": options.path}
    if len(options.cause) > 1 and options.contrast:
        query["contrast"] = tuple(parse_names([setting]) for setting in options.contrast)
    return query


def _load_model_and_data(options: Namespace) -> tuple[pplci.Model, pplci.Dataset]:
    """The model comes first, so that its errors are raised before a large file is read."""
    return build_model(options), read_data(options)


def _run_effect(options: Namespace) -> None:
    model, data = _load_model_and_data(options)
    result = pplci.effect(
        data,
        options.cause,
        options.outcome,
        model,
        method=options.method,
        by=options.by,
        estimand=options.estimand,
        scale=options.scale,
        repeats=options.repeats,
        **_get_query_options(options),
    )
    write_result(result, options)
    if options.report and options.by is None:
        from pplci.api.compare import compare_with_posterior

        compare_with_posterior(result.question, {result.method: result}, {}, None).report(options.report)


def _run_effects(options: Namespace) -> None:
    selects_pairs = options.discoveries or options.by_guide or options.no_guide_filter
    fdr = 0.05 if selects_pairs and options.fdr is None else options.fdr
    if fdr is not None:
        validate_fdr(fdr)
        if options.simultaneous:
            raise PplciError("Give either --simultaneous or --discoveries (--fdr), which sets its own level.")
    model, data = _load_model_and_data(options)
    result = pplci.effects(
        data,
        model,
        causes=parse_names(options.causes),
        outcomes=parse_names(options.outcomes),
        simultaneous=options.simultaneous,
        method=options.method,
        estimand=options.estimand,
        scale=options.scale,
        repeats=options.repeats,
        **_get_question_options(options),
    )
    view = GuideEffects if options.by_guide else Discoveries
    write_result(result if fdr is None else view(result, fdr, not options.no_guide_filter), options)


def _run_compare(options: Namespace) -> None:
    model, data = _load_model_and_data(options)
    result = pplci.compare(
        data,
        options.cause,
        options.outcome,
        model,
        estimand=options.estimand,
        scale=options.scale,
        sampler=options.sampler,
        **_get_query_options(options),
    )
    write_result(result, options)


def _run_posterior(options: Namespace) -> None:
    model, data = _load_model_and_data(options)
    result = pplci.posterior(
        data,
        options.cause,
        options.outcome,
        model,
        sampler=options.sampler,
        scale=options.scale,
        draws=options.draws,
        tune=options.tune,
        **_get_query_options(options),
    )
    write_result(result, options)
    if options.netcdf:
        result.to_netcdf(options.netcdf)


def _run_dose_response(options: Namespace) -> None:
    model, data = _load_model_and_data(options)
    arguments = data, options.cause, options.outcome, model
    settings = {"values": options.values, "alpha": options.alpha, "random_seed": options.random_seed}
    if options.method == "all":
        write_result(pplci.compare_dose_responses(*arguments, **settings), options)
    else:
        write_result(pplci.estimate_dose_response(*arguments, method=options.method, **settings), options)


def _run_check(options: Namespace) -> None:
    model, data = _load_model_and_data(options)
    write_result(pplci.check(data, model), options)


def _run_fit(options: Namespace) -> None:
    model, data = _load_model_and_data(options)
    write_result(pplci.fit(data, model), options)


def _run_simulate(options: Namespace) -> None:
    if bool(options.source) == bool(options.model):
        raise PplciError("Give one model to simulate from, such as: pplci simulate M3.1")
    model = pplci.Model.load(options.source or options.model, options.causes_in)
    interventions = [parse_intervention(text) for text in options.do]
    data = pplci.simulate(model, options.n, interventions, random_seed=options.random_seed)
    for note in data.notes:
        print_message(note)
    write_output_table([data.to_frame()], options.out)


def _run_study(options: Namespace) -> None:
    results = pplci.run_study(
        options.study,
        options.out,
        replications=options.replications,
        workers=options.workers,
        scheduler=options.scheduler,
    )
    write_output(f"Wrote {len(results):,} rows to {Path(options.out, 'results.csv')}, and the figures beside it.\n")


def _run_plan(options: Namespace) -> None:
    from pplci.study.planning import build_analysis_model

    source: pplci.Dataset | pplci.Model
    if options.data and not options.truth:
        model, source = _load_model_and_data(options)
    elif options.truth and not options.data:
        source = pplci.Model.load(options.truth, options.causes_in)
        model = build_model(options) if options.model else apply_model_options(build_analysis_model(source), options)
    elif options.model and not options.data:
        source = pplci.Model.load(options.model, options.causes_in)
        model = apply_model_options(build_analysis_model(source), options)
    else:
        raise PplciError("Give either pilot data, or a model with true parameters (--truth).")
    result = pplci.plan(
        source,
        options.cause,
        options.outcome,
        options.budget,
        model,
        width=options.width,
        power=options.power,
        targets=parse_names(options.can_set),
        limits=parse_limits(options.limits),
        observational=options.observational,
        spreads=options.spreads,
        values=parse_do_values(options.values),
        method=options.method,
        replications=options.replications,
        **_get_question_options(options),
    )
    write_result(result, options)


def _run_models(options: Namespace) -> None:
    from pplci.model.loading import list_bundled_models
    from pplci.report.blocks import format_table

    files = list_bundled_models()
    write_output(
        format_table((name, tomllib.loads(file.read_text("utf-8"))["description"]) for name, file in files.items())
        + "\n"
    )


_COMMANDS: dict[str, Callable[[Namespace], None]] = {
    "effect": _run_effect,
    "effects": _run_effects,
    "compare": _run_compare,
    "posterior": _run_posterior,
    "dose-response": _run_dose_response,
    "check": _run_check,
    "fit": _run_fit,
    "simulate": _run_simulate,
    "study": _run_study,
    "plan": _run_plan,
    "models": _run_models,
}
