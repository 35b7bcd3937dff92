"""Errors that the user can correct, their shared message fragments, and checks of common arguments."""

import difflib
import functools
import inspect
from collections.abc import Callable, Iterable
from numbers import Integral, Real


class PplciError(Exception):
    """Root of every error that the user can correct. The message names the cause and what to do.

    Examples
    --------
    >>> try:
    ...     pplci.read("absent.csv")
    ... except pplci.PplciError as error:
    ...     print(error)
    There is no data file at absent.csv.
    """


class DataError(PplciError):
    """The data cannot be read or used as they are.

    Examples
    --------
    >>> try:
    ...     pplci.read("examples/trial.csv", intervention="doo")
    ... except pplci.DataError as error:
    ...     print(error)
    examples/trial.csv has no column 'doo'. Did you mean 'do'?
    """


class ModelError(PplciError):
    """The declared graph, knowledge or mechanisms cannot be used as they are.

    Examples
    --------
    >>> try:
    ...     pplci.Model("a -> b -> a")
    ... except pplci.ModelError as error:
    ...     print("cycle" in str(error))
    True
    """


class NotApplicableError(PplciError):
    """The method does not apply to this model or these data. The message names one that does.

    Examples
    --------
    >>> data = pplci.read("examples/trial.csv", intervention="do")
    >>> try:
    ...     pplci.effect(data, "dose", "response", method="dual")
    ... except pplci.NotApplicableError as error:
    ...     print("observational rows only" in str(error))
    True
    """


class BudgetError(PplciError):
    """The job would pass a stated limit of time or memory.

    Examples
    --------
    >>> import numpy as np
    >>> try:
    ...     pplci.Dataset(np.zeros((3, 20_000)))
    ... except pplci.BudgetError as error:
    ...     print(error)
    20,000 variables are past the limit of ...
    """


class UnsolvedError(PplciError):
    """A likelihood has no maximum that could be found. Confidence sets widen instead of raising this."""


class OptionError(PplciError, TypeError):
    """A call names an option that does not exist."""


class PplciWarning(UserWarning):
    """The input or the result may need attention.

    Examples
    --------
    To stop at any of them:

    >>> import warnings
    >>> with warnings.catch_warnings():
    ...     warnings.simplefilter("error", pplci.PplciWarning)
    ...     data = pplci.read("examples/trial.csv", intervention="do")
    """


def format_names(names: Iterable[object], max_count: int = 12) -> str:
    """Quote `names` for a message, truncated to `max_count`."""
    quoted = [repr(str(name)) for name in names]
    remainder = f" and {len(quoted) - max_count} more" if len(quoted) > max_count else ""
    return ", ".join(quoted[:max_count]) + remainder


def suggest_name(name: object, known_names: Iterable[str]) -> str:
    """A sentence that offers the closest of `known_names`, or lists them."""
    folded = {candidate.casefold(): candidate for candidate in known_names}
    if closest := difflib.get_close_matches(str(name).casefold(), folded, n=1):
        return f"Did you mean {folded[closest[0]]!r}?"
    return f"Choose from {format_names(folded.values())}." if folded else ""


def check_keywords[**Arguments, Result](function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Make an unknown keyword argument raise `OptionError`. Python's own suggestion misses `seed` for `random_seed`."""

    @functools.wraps(function)
    def call_with_keyword_check(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        try:
            return function(*arguments, **keywords)
        except TypeError:
            signature = inspect.getfullargspec(function)
            options = [name for name in (*signature.args, *signature.kwonlyargs) if name not in ("self", "cls")]
            unknown = next((name for name in keywords if name not in options), None)
            if unknown is None or signature.varkw:
                raise
        name = function.__qualname__.removesuffix(".__init__").rpartition("<locals>.")[2]
        raise OptionError(f"{name} has no option {unknown!r}. {suggest_name(unknown, options)}".rstrip())

    return call_with_keyword_check


def require_count(name: str, value: object, minimum: int = 1, maximum: int = 10**9) -> None:
    """The option `name` must be an integer from `minimum` to `maximum`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not minimum <= int(value) <= maximum:
        raise PplciError(f"{name} must be a whole number from {minimum:,} to {maximum:,}, not {value!r}.")


def require_seed(seed: object) -> None:
    """`seed` must be an unsigned 64-bit integer."""
    require_count("random_seed", seed, 0, 2**64 - 1)


def require_alpha(alpha: object) -> None:
    if not isinstance(alpha, Real) or not 0 < float(alpha) < 1:
        raise PplciError(f"alpha must lie strictly between 0 and 1 (0.05 gives a 95% set), not {alpha!r}.")
