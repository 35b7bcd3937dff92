"""Formulas in graph text: `y ~ x * w + (1 | site)`, and lavaan's `a ~~ b` and `u =~ a + b`.

This module parses the syntax, and finds the edges that it implies. `model/terms.py` gives the terms their meaning.
formulaic expands the operators. Nothing here evaluates an expression.
"""

import ast
import json
import re
from collections.abc import Iterator
from typing import NamedTuple

from pplci.errors import ModelError
from pplci.names import clean_name

FORMULAS_ATTRIBUTE = "formulas"
"""The attribute in which a parsed graph's node holds its `FormulaStatement`s."""
MAX_FORMULA_LENGTH = 2_000
MAX_TERM_COUNT = 500
_MAX_EXPANSION = 20_000
"""The limit on an upper bound of the terms that the operators expand to, which is checked before they are."""

_QUOTED = r"""`[^`\n]*`|"(?:[^"\\\n]|\\.)*"|(?<!\w)'[^'\n]*'"""
_COMMENT = r"(?<![^\s;])(?:\#|//).*"
_LEXEME = re.compile(rf"{_QUOTED}|{_COMMENT}|\|\||(?s:.)")
# A line that ends or starts with "+" continues a formula.
_STATEMENT = re.compile(rf"(?:{_QUOTED}|{_COMMENT}|[+~][ \t]*(?:\#.*)?\n|\n[ \t]*\+|[^;\n])+")
_NAME = r"""(?:`[^`]+`|"[^"]+"|[^\W\d][\w.]*)"""
_FORMULA = re.compile(
    rf"\s*(?P<left>{_NAME}\s*(?:(?:\|\s*\w+\s*)?\([^~]*\)\s*)?)(?P<operator>=~|~~|~)(?!\s*>)(?P<right>(?s:.)*)"
)
_TRIALS_FUNCTIONS = ("p", "prop", "proportion", "trials")
_RESPONSE_OPTIONS = {**dict.fromkeys(_TRIALS_FUNCTIONS, "trials"), "censored": "censored", "cens": "censored"}
_RESPONSE_OPTIONS["Surv"] = "event"


class TermList(NamedTuple):
    """A sum of terms without group terms."""

    terms: tuple[tuple[ast.expr, ...], ...]
    """Each is a product of factors. A `Name` holds a column's name, which need not be an identifier."""
    intercept: bool

    @property
    def names(self) -> list[str]:
        return [name for term in self.terms for factor in term for name in list_names(factor)]


class GroupSyntax(NamedTuple):
    """`(terms | columns)`, or `(terms || columns)` if not `correlated`."""

    terms: TermList
    columns: tuple[str, ...]
    correlated: bool


class FormulaStatement(NamedTuple):
    response: str
    parameter: str | None
    """The parameter of the response's family that the formula predicts, or None for the main one."""
    options: dict[str, str | float]
    """What the left side declares about the response: "trials", "censored" or "event"."""
    fixed: TermList
    groups: tuple[GroupSyntax, ...]

    @property
    def parents(self) -> list[str]:
        trials = self.options.get("trials")
        names = [*self.fixed.names, *(name for group in self.groups for name in group.terms.names)]
        return list(dict.fromkeys([*names, *([trials] if isinstance(trials, str) else [])]))


def replace_formulas(text: str) -> tuple[str, list[FormulaStatement]]:
    """Return `text` with each formula replaced by its edges, on the same line, and the parsed `~` statements."""
    statements: list[FormulaStatement] = []

    def replace_statement(match: re.Match[str]) -> str:
        source = "".join(lexeme for lexeme in _LEXEME.findall(match[0]) if not re.fullmatch(_COMMENT, lexeme))
        formula = _FORMULA.fullmatch(source)
        if formula is None or re.search(r"->|<-(?!\s*\d)|~", re.sub(_QUOTED, "", formula["right"])):
            return match[0]
        try:
            if len(source) > MAX_FORMULA_LENGTH:
                raise ModelError(f"it is longer than {MAX_FORMULA_LENGTH:,} characters")
            left, right = formula["left"].strip(), " ".join(formula["right"].split())
            if formula["operator"] != "~":
                edges = _format_lavaan_edges(left, formula["operator"], right)
            else:
                statement = _parse_statement(left, right)
                # As in Bambi, a formula for sigma belongs to the preceding response.
                if (
                    left == "sigma"
                    and statements
                    and len(re.findall(r"\bsigma\b", text)) == _count_sigma_formulas(text)
                ):
                    statement = statement._replace(response=statements[-1].response, parameter="sigma")
                statements.append(statement)
                response = _quote_name(statement.response)
                edges = [*(f"{_quote_name(parent)} -> {response}" for parent in statement.parents), response]
        except ModelError as error:
            line = text.count("\n", 0, match.start()) + 1
            raise ModelError(f"Line {line} of the graph: cannot read {source.strip()[:80]!r}: {error}.") from error
        return "; ".join(edges) + "\n" * match[0].count("\n")

    return (_STATEMENT.sub(replace_statement, text) if "~" in text else text), statements


def _count_sigma_formulas(text: str) -> int:
    return len(re.findall(r"\bsigma\s*~(?!~)", text))


def _quote_name(name: str) -> str:
    return json.dumps(name, ensure_ascii=False)


def _format_lavaan_edges(left: str, operator: str, right: str) -> list[str]:
    parts = [left, *(part.strip() for part in _split_top_level(right, "+"))]
    if not all(re.fullmatch(_NAME, part) for part in parts):
        raise ModelError(f"{operator} joins only names, as in 'a {operator} b + c'")
    first, *others = (_quote_name(part.strip('`"')) for part in parts)
    if operator == "=~":
        return [f"{first} [latent, factor]", *(f"{first} -> {other}" for other in others)]
    return [first if other == first else f"{first} <-> {other}" for other in others]


def _parse_statement(left: str, right: str) -> FormulaStatement:
    fixed, groups = [], []
    for summand in map(str.strip, _split_top_level(right, "+")):
        inner = summand[1:-1] if summand.startswith("(") and summand.endswith(")") else ""
        bar = next((bar for bar in ("||", "|") if len(_split_top_level(inner, bar)) == 2), None)
        if bar is None:
            fixed.append(summand)
            continue
        terms, grouping = _split_top_level(inner, bar)
        for columns in parse_terms(grouping).terms:
            names = tuple(column.id for column in columns if isinstance(column, ast.Name))
            if len(names) < len(columns):
                raise ModelError("a group is a column's name, or names joined by ':' or '/'")
            groups.append(GroupSyntax(parse_terms(terms), names, bar == "|"))
    return FormulaStatement(*_parse_left_side(left), parse_terms(" + ".join(fixed or ["1"])), tuple(groups))


def _parse_left_side(text: str) -> tuple[str, str | None, dict[str, str | float]]:
    match _parse_expression(re.sub(r'"([^"]+)"', r"`\1`", text)):
        case ast.Name(response):
            return response, None, {}
        case ast.Call(ast.Name(parameter), [ast.Name(response)], []):
            return response, parameter, {}
        case ast.Call(ast.Name(function), [ast.Name(response), argument], []) | ast.BinOp(
            ast.Name(response), ast.BitOr(), ast.Call(ast.Name(function), [argument], [])
        ) if function in _RESPONSE_OPTIONS:
            if isinstance(argument, ast.Name):
                return response, None, {_RESPONSE_OPTIONS[function]: argument.id}
            if isinstance(argument, ast.Constant) and isinstance(argument.value, int | float):
                return response, None, {_RESPONSE_OPTIONS[function]: argument.value}
    raise ModelError(
        "the left side is a name, or like sigma(y), y | trials(n), p(y, n), censored(y, status) or Surv(y, event)"
    )


def parse_terms(text: str) -> TermList:
    """Expand the operators `+ - * / : ^` of a right side without group terms."""
    from formulaic import Formula, SimpleFormula
    from formulaic.errors import FormulaicError

    outside_calls = list(_iterate_lexemes_outside_calls(text))
    # Graph text quotes names with double quotes, and formulaic with backticks.
    text = "".join(f"`{part[1:-1]}`" if is_outside and part[0] == '"' else part for part, is_outside in outside_calls)
    _check_expansion("".join(part if len(part) == 1 else "x" for part, is_outside in outside_calls if is_outside))
    try:
        formula = Formula(text)
    except (FormulaicError, SyntaxError, RecursionError) as error:
        raise ModelError(str(error).strip().partition("\n")[0].rstrip(".")) from error
    if not isinstance(formula, SimpleFormula):
        raise ModelError("a group term needs parentheses, as in (1 | site)")
    if len(formula) > MAX_TERM_COUNT:
        raise ModelError(f"it has more than {MAX_TERM_COUNT} terms")
    terms = [term for term in formula if str(term) != "1"]
    return TermList(tuple(tuple(map(_parse_factor, term.factors)) for term in terms), len(terms) < len(formula))


def _check_expansion(operators: str) -> None:
    """`operators` is a right side without the arguments of calls. This also rejects lavaan's fixed coefficients."""
    for summand in _split_top_level(operators.replace("**", "^"), "+"):
        if re.search(r"(?<![\w.^])[\d.]+\s*\*", summand):
            raise ModelError("a coefficient cannot be fixed by a product. Write offset(0.5 * x) for that")
        size = 1.0
        for factor in re.split(r"[*:/]", summand):
            size *= factor.count("+") + 2
        for power in re.findall(r"\^\s*(\d+)", summand):
            size = min(size, _MAX_EXPANSION + 1) ** min(int(power), 20)
        if size > _MAX_EXPANSION:
            raise ModelError(f"it has more than {MAX_TERM_COUNT} terms")


def _parse_factor(factor: object) -> ast.expr:
    method, expression = factor.eval_method.value, factor.expr  # type: ignore[attr-defined]
    if method == "literal":
        raise ModelError(f"{expression} is a constant, not a term")
    return ast.Name(clean_name(expression)) if method == "lookup" else _parse_expression(expression)


def _parse_expression(text: str) -> ast.expr:
    """Return the syntax tree, in which backticked and dotted names are `Name` nodes, and `np.log` is `log`."""
    names: dict[str, str] = {}

    def add_placeholder(match: re.Match[str]) -> str:
        if match[0][0] in "\"'" or match[0] in ("True", "False"):
            return match[0]
        placeholder = f"name{len(names)}"
        names[placeholder] = clean_name(match[0].strip("`"))
        return placeholder

    source = re.sub(rf"{_QUOTED}|(?<![\w.])[^\W\d][\w.]*+(?!\s*(?:\(|=[^=]))", add_placeholder, text)
    try:
        tree = ast.parse(re.sub(r"\b(?:np|numpy)\.(?=\w+\()", "", source).replace("^", "**").strip(), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise ModelError(f"{text!r} is not an expression") from error
    for node in ast.walk(tree):
        if isinstance(node, ast.Name):
            node.id = names.get(node.id, node.id)
    return tree


def list_names(expression: ast.AST) -> list[str]:
    """Return the variables that a factor reads. The standard errors in `me(x, se)` are not one."""
    match expression:
        case ast.Name(name):
            return [name]
        case ast.Call(_, arguments):
            return list_names(arguments[0]) if arguments else []
    return [name for child in ast.iter_child_nodes(expression) for name in list_names(child)]


def _split_top_level(text: str, separator: str) -> list[str]:
    """Split at each `separator` that is outside all brackets and quotes."""
    parts, depth = [""], 0
    for lexeme in _LEXEME.findall(text):
        depth += (lexeme in "([{") - (lexeme in ")]}")
        if depth < 0:
            return [text]
        if lexeme == separator and not depth:
            parts.append("")
        else:
            parts[-1] += lexeme
    return parts


def _iterate_lexemes_outside_calls(text: str) -> Iterator[tuple[str, bool]]:
    """Yield each lexeme, and whether it is outside the arguments of every call."""
    is_call_stack, previous = [], " "
    for lexeme in _LEXEME.findall(text):
        if lexeme in "({":
            is_call_stack.append(lexeme == "{" or previous.isalnum() or previous == "_")
        yield lexeme, not any(is_call_stack)
        if lexeme in ")}" and is_call_stack:
            is_call_stack.pop()
        previous = lexeme
