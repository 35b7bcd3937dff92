"""The commands and their options. Nothing heavy is imported here, so that --help is instant."""

from argparse import ArgumentParser
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from pplci.version import __version__

_LIST_HELP = "a comma-separated list; may be repeated"


class OptionGroup(Protocol):
    """A parser, or one of its argument groups."""

    @property
    def add_argument(self) -> Callable[..., Any]: ...


# Groups of options that several commands share.


def _add_data(parser: ArgumentParser, *, required: bool = True) -> None:
    parser.add_argument(
        "data",
        nargs="+" if required else "*",
        help="CSV, TSV, Excel, Parquet, Stata, SPSS, R or AnnData files or directories; - for standard input",
    )
    add = parser.add_argument_group("data").add_argument
    add("--intervention", metavar="COLUMN", help="the column that says what each row intervened on")
    add(
        "--target",
        "--targets",
        action="append",
        metavar="LABEL=NAMES",
        help="what a label, file or sheet intervenes on; LABEL may hold *, and NAMES may be empty",
    )
    add("--mask", action="append", metavar="NAME=COLUMN", help="a true/false column that marks interventions on NAME")
    add(
        "--soft",
        action="append",
        nargs="?",
        const=True,
        metavar="LABEL",
        help="a condition whose targets keep their parents; without a label, every condition",
    )
    add("--no-soft", action="store_true", help="every intervention sets its targets; by default it may only push them")
    add("--unmeasured-targets", action="store_true", help="labels may name targets that are no columns")
    add("--guide", metavar="COLUMN", help="a screen's column of guides, where --intervention names their targets")
    add("--library-size", metavar="COLUMN", help="a screen's column of total counts (default: the row sums)")
    add("--no-library-size", action="store_true", help="analyse a screen's counts as plain numbers, unnormalised")
    add(
        "--covariates",
        action="append",
        metavar="NAMES",
        help="columns of any type that come before every variable, and are always adjusted for: a comma-separated "
        "list, or a formula such as 'sex + bs(age, df=4) + C(site)'",
    )
    add("--categorical", action="append", metavar="NAMES", help=f"columns of numbers that are categories: {_LIST_HELP}")
    add("--cluster", metavar="COLUMN", help="the column whose equal values mark dependent rows")
    add("--weights", metavar="COLUMN", help="the column of sampling weights")
    add("--frequency-weights", metavar="COLUMN", help="the column that counts the observations in each row")
    add(
        "--time",
        nargs="?",
        const=True,
        metavar="COLUMN",
        help="rows are serially dependent, in the order of this column of numbers or dates, or else of the file",
    )
    add("--variables", action="append", metavar="NAMES", help=f"the columns to use: {_LIST_HELP}")
    add("--exclude", action="append", metavar="NAMES", help=f"columns to leave out: {_LIST_HELP}")
    add(
        "--log",
        action="append",
        nargs="?",
        const=True,
        metavar="NAMES",
        help="take logarithms of these columns, or of all",
    )
    add("--missing", choices=["error", "drop", "impute"], default="error", help="what to do with incomplete rows")
    add(
        "--missing-codes",
        action="append",
        metavar="[COLUMN=]VALUES",
        help=f"further values that mean missing, such as -99: {_LIST_HELP}",
    )
    add(
        "--real-values",
        action="append",
        metavar="[COLUMN=]VALUES",
        help="extreme values that only look like codes for missing, or 'all'",
    )
    add("--sheet", action="append", help="a sheet, R object or AnnData layer to read, or * for all; may be repeated")
    add("--decimal", choices=[".", ","], metavar="MARK", help="the decimal mark, where the file leaves it in doubt")
    add("--delimiter", metavar="CHARACTER", help="the cell separator, where the file leaves it in doubt")
    add("--encoding", metavar="CODEC", help="the codec of text data files, such as cp1251 (default: detected)")


def _parse_word_or_number(text: str) -> str | float:
    try:
        return float(text)
    except ValueError:
        return text


def _add_model(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("model")
    add = group.add_argument
    add("--model", metavar="FILE", help="a model, graph or knowledge file, or a bundled model's name")
    _add_causes_in(group)
    add("--graph", metavar="TEXT", help="a known graph, such as 'a -> b -> c; b <-> c'; also 'u [latent]' and 'a -- b'")
    add("--tier", action="append", metavar="NAMES", help="the variables of one tier; repeat it, earliest first")
    add("--required", action="append", metavar="EDGES", help="edges that the graph has, such as 'a -> b'")
    add("--forbidden", action="append", metavar="EDGES", help="edges that the graph lacks")
    add(
        "--confounding",
        type=_parse_word_or_number,
        metavar="none|any|SHARE",
        help="none: no unmeasured confounder; any: only experiments and a graph's instruments count; "
        "0.05: an unmeasured confounder explains at most 5%%",
    )
    add("--variances", choices=["unequal", "equal", "partial"], help="of the errors (default: unequal)")
    add("--no-intercept", action="store_true", help="assume that all means are zero")
    add(
        "--noise",
        action="append",
        metavar="[NAME=]FAMILY",
        help="for all variables, or repeated for each: normal (default), any (unknown), binary, gamma, ...",
    )


def _add_causes_in(options: OptionGroup) -> None:
    options.add_argument("--causes-in", choices=["rows", "columns"], help="where an adjacency matrix has its causes")


def _add_seed(options: OptionGroup) -> None:
    options.add_argument("--random-seed", "--seed", type=int, default=0, metavar="N", help="default: 0")


def _add_question(
    parser: ArgumentParser, *, pair: bool = True, method: bool = True, joint: bool = False, contrast: bool = True
) -> OptionGroup:
    """The group is returned, so that a command can add options of its own to it."""
    group = parser.add_argument_group("question")
    add = group.add_argument
    if pair:
        cause_help = "the variable that is changed" + "; repeat it for a joint intervention" * joint
        add("--cause", required=True, action="append" if joint else "store", metavar="NAME", help=cause_help)
        add("--outcome", required=True, metavar="NAME", help="the variable that responds")
    if method:
        add("--method", default="auto", help="auto (default), experiment, ancestral, two-stage, split, lrt or dual")
    add("--alpha", type=float, default=0.05, help="the significance level (default: 0.05)")
    contrast_help = "compare these two values or labels of the cause" + "; for several causes, as in 0,0 1,1" * joint
    if contrast:
        add("--contrast", nargs=2, metavar=("A", "B"), help=contrast_help)
    _add_seed(group)
    return group


def _add_estimand(question: OptionGroup, *, population: bool = True, paths: bool = True) -> None:
    if paths:
        question.add_argument("--mediators", action="append", metavar="NAMES", help="default: all in the graph")
        question.add_argument(
            "--path",
            choices=["total", "direct", "indirect"],
            default="total",
            help="the total effect (default), or the natural effect past the mediators or through them",
        )
    if population:
        question.add_argument(
            "--estimand",
            choices=["ate", "att", "atc", "overlap"],
            default="ate",
            help="average over all rows (default), the treated, the controls, or the rows where the arms overlap",
        )
    question.add_argument(
        "--scale",
        choices=["difference", "ratio", "odds-ratio"],
        default="difference",
        help="how the two means are compared (default: difference)",
    )


def _add_repeats(question: OptionGroup) -> None:
    question.add_argument("--repeats", type=int, default=1, metavar="K", help="for split: combine K random splits")


def _add_pvalue(question: OptionGroup) -> None:
    question.add_argument("--pvalue", action="store_true", help="give p-values, even where that takes further solves")


def _add_sampler(question: OptionGroup) -> None:
    question.add_argument(
        "--sampler", choices=["nuts", "exact"], help="for a known graph (default: exact where possible)"
    )


def _add_output(parser: ArgumentParser, *, csv: bool = True, plot: bool = True, report: bool = False) -> None:
    group = parser.add_argument_group("output")
    formats = group.add_mutually_exclusive_group()
    formats.add_argument("--json", action="store_true", help="print JSON")
    if csv:
        formats.add_argument("--csv", action="store_true", help="print CSV")
    group.add_argument("--out", metavar="FILE", help="write to a file, in the format that its suffix names")
    if plot:
        group.add_argument("--plot", metavar="FILE", help="save the plot as PNG, SVG or PDF")
    if report:
        group.add_argument("--report", metavar="FILE", help="write a self-contained HTML page")


# The options of each command.


def _add_effect_options(parser: ArgumentParser) -> None:
    _add_data(parser)
    _add_model(parser)
    question = _add_question(parser, joint=True)
    _add_estimand(question)
    question.add_argument("--by", metavar="COLUMN", help="give a set for each level of this covariate")
    _add_pvalue(question)
    _add_repeats(question)
    _add_output(parser, report=True)


def _add_effects_options(parser: ArgumentParser) -> None:
    _add_data(parser)
    _add_model(parser)
    question = _add_question(parser, pair=False)
    _add_estimand(question, paths=False)
    add = question.add_argument
    add("--by-guide", action="store_true", help="a screen's discoveries, with a row for each guide and its knock-down")
    add("--no-guide-filter", action="store_true", help="also list the discoveries that rest on one of several guides")
    add("--causes", action="append", metavar="NAMES", help=f"default: a screen's targets, or else all: {_LIST_HELP}")
    add("--outcomes", action="append", metavar="NAMES", help=f"default: all: {_LIST_HELP}")
    add("--simultaneous", action="store_true", help="make all the sets hold at once")
    add("--discoveries", action="store_true", help="give only the pairs with an effect, with sets that allow for that")
    add("--fdr", type=float, metavar="RATE", help="the same, at this false discovery rate (default: 0.05)")
    _add_pvalue(question)
    _add_repeats(question)
    _add_output(parser, report=True)


def _add_compare_options(parser: ArgumentParser) -> None:
    _add_data(parser)
    _add_model(parser)
    question = _add_question(parser, method=False, joint=True)
    _add_estimand(question)
    _add_sampler(question)
    _add_output(parser, report=True)


def _add_dose_response_options(parser: ArgumentParser) -> None:
    _add_data(parser)
    _add_model(parser)
    add = _add_question(parser, method=False, contrast=False).add_argument
    add("--values", type=float, nargs="+", metavar="DOSE", help="default: those observed, or a grid over them")
    add(
        "--method",
        choices=["auto", "lrt", "split", "posterior", "all"],
        default="auto",
        help="all: the four side by side (default: auto)",
    )
    _add_output(parser, report=True)


def _add_posterior_options(parser: ArgumentParser) -> None:
    _add_data(parser)
    _add_model(parser)
    question = _add_question(parser, method=False, joint=True)
    _add_estimand(question, population=False)
    _add_sampler(question)
    add = question.add_argument
    add("--draws", type=int, default=1000, metavar="N", help="in each of four chains (default: 1000)")
    add("--tune", type=int, default=500, metavar="N", help="NUTS's warm-up in each chain (default: 500)")
    add("--netcdf", metavar="FILE", help="save the draws for ArviZ")
    _add_output(parser)


def _add_check_options(parser: ArgumentParser) -> None:
    _add_data(parser)
    _add_model(parser)
    _add_output(parser)


def _add_fit_options(parser: ArgumentParser) -> None:
    _add_data(parser)
    _add_model(parser)
    _add_output(parser, csv=False, plot=False)


def _add_simulate_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("source", nargs="?", metavar="MODEL", help="a model file with true parameters, or a bundled model's name")
    add("--model", metavar="FILE", help="the same, as an option")
    _add_causes_in(parser)
    add("-n", "--n", "--rows", type=int, default=1000, help="observational rows (default: 1000)")
    add(
        "--do",
        action="append",
        default=[],
        metavar="TARGETS:ROWS",
        help="rows under an intervention. Each target is NAME (standard normal values), "
        "NAME=VALUE or NAME=MEAN~SD; join several with ;",
    )
    _add_seed(parser)
    add("--out", metavar="FILE", help="write to a .csv, .tsv, .parquet or .xlsx file")


def _add_study_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("study", metavar="STUDY.toml", help="the study file")
    add(
        "--out",
        required=True,
        metavar="DIR",
        help="the directory for results.csv and figures; a stopped study resumes from it",
    )
    add("--replications", type=int, metavar="N", help="in place of the file's number")
    add("--workers", type=int, metavar="N", help="local processes (default: one for each core)")
    add("--scheduler", metavar="ADDRESS", help="run on this Dask cluster")


def _add_plan_options(parser: ArgumentParser) -> None:
    _add_data(parser, required=False)
    _add_model(parser)
    _add_question(parser)
    add = parser.add_argument_group("designs").add_argument
    add("--budget", type=int, metavar="ROWS", help="how many new rows can be taken")
    add("--width", type=float, help="find how many rows give a set of this expected width")
    add("--power", type=float, metavar="CHANCE", help="find how many rows give this chance to exclude 0")
    add("--limits", action="append", metavar="NAME=LOW,HIGH", help="the range within which a variable can be set")
    add(
        "--truth",
        metavar="FILE",
        help="without pilot data: a model with true parameters (default: --model, with its graph treated as unknown)",
    )
    add("--can-set", action="append", metavar="NAMES", help=f"the variables that can be intervened on: {_LIST_HELP}")
    add(
        "--observational",
        type=float,
        nargs="+",
        default=[0.0, 0.5],
        metavar="SHARE",
        help="shares to try (default: 0 0.5)",
    )
    add(
        "--spreads",
        type=float,
        nargs="+",
        metavar="TIMES",
        help="try normal do-values with these spreads, in standard deviations",
    )
    add("--values", action="append", metavar="NAME=MEAN~SD", help="the do-values of one variable")
    add("--replications", type=int, default=400, metavar="N", help="simulations of each design (default: 400)")
    _add_output(parser)


def _add_models_options(parser: ArgumentParser) -> None:
    """It has no options."""


class _Command(NamedTuple):
    name: str
    summary: str
    add_options: Callable[[ArgumentParser], None]


# `commands.py` says what each of them does.
_COMMANDS = (
    _Command("effect", "a confidence set for one effect", _add_effect_options),
    _Command("effects", "confidence sets for all pairs, or a screen's discoveries", _add_effects_options),
    _Command("compare", "every method, the posterior and the baselines", _add_compare_options),
    _Command("posterior", "the posterior of one effect", _add_posterior_options),
    _Command("dose-response", "the mean outcome at each dose, with a simultaneous band", _add_dose_response_options),
    _Command("check", "say where the model fails", _add_check_options),
    _Command("fit", "maximum likelihood; --out FILE.toml saves a model file", _add_fit_options),
    _Command("simulate", "draw rows from a model", _add_simulate_options),
    _Command("study", "run a simulation study", _add_study_options),
    _Command("plan", "rank designs for the next experiment", _add_plan_options),
    _Command("models", "list the bundled models", _add_models_options),
)


def build_parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="pplci",
        description="Total causal effects with honest uncertainty, when the graph is unknown or partly known.",
    )
    parser.add_argument("--version", action="version", version=f"pplci {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary, add_options in _COMMANDS:
        sentence = f"{summary[0].upper()}{summary[1:]}."
        add_options(subparsers.add_parser(name, help=summary, description=sentence))
    return parser
