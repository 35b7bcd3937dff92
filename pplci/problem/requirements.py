"""The features of a problem, and the requirements on them of a job (a method, a sampler, `fit`, `plan`).

Each job declares its `Requirements` in its own module. This one holds the restrictions that several jobs share.
Limits that depend on the sample size, or on a budget of work, are checked by the job itself.
"""

from enum import Flag, auto
from typing import NamedTuple

from pplci.errors import NotApplicableError


class ProblemFeature(Flag):
    """The properties of a model and its data that determine which jobs apply."""

    NOT_GAUSSIAN = auto()
    """Some mechanism is not linear, or some error distribution is not normal."""
    NOT_LINEAR = auto()
    """Some variable is not a weighted sum of its parents plus noise, or is not recorded exactly."""
    COMPILED_LIKELIHOOD = auto()
    """Some node is not `Node.is_simple`, so only the compiled model has its likelihood."""
    GROUP_TERMS = auto()
    CENSORING = auto()
    MEASUREMENT_ERROR = auto()
    """Some variable is among `Assumptions.inexact_names`."""
    COUPLED_INTEGRALS = auto()
    """A row has an unknown true value, and either a second one or a group effect, in a model that is not normal."""
    UNKNOWN_NOISE = auto()
    """Some error distribution is declared as "any"."""
    EQUAL_VARIANCES = auto()
    PARTIAL_VARIANCES = auto()
    INTERVENTIONS = auto()
    SOFT_INTERVENTIONS = auto()
    SINGLE_GRAPH = auto()
    """The graph is declared, or the background knowledge leaves only one order up to equivalence."""
    UNKNOWN_ORDER = auto()
    NO_DECLARED_GRAPH = auto()
    LATENT_VARIABLES = auto()
    """The declared graph has a latent node or a bidirected edge."""
    UNDIRECTED_EDGES = auto()
    """The declared graph has an edge of unknown direction."""
    EDGE_PRIORS = auto()
    COVARIATES = auto()
    DEPENDENT_OBSERVATIONS = auto()
    """A cluster or a time is declared."""
    TIME_SERIES = auto()
    """A time is declared, and no cluster."""
    SAMPLING_WEIGHTS = auto()
    IMPUTED_VALUES = auto()
    """Some variable or covariate has imputed cells."""
    NO_CONFOUNDING = auto()
    BOUNDED_CONFOUNDING = auto()
    ANY_CONFOUNDING = auto()
    """These three are declared with `confounding`."""


NOT_ONE_DAG = ProblemFeature.LATENT_VARIABLES | ProblemFeature.UNDIRECTED_EDGES
"""With either of these, the declared graph's directed edges do not determine the model."""


class Restriction(NamedTuple):
    features: ProblemFeature
    """A job with this restriction refuses a problem that has all of these."""
    reason: str
    """It completes "does not apply:"."""


class Requirements(NamedTuple):
    job: str
    restrictions: tuple[Restriction, ...] = ()
    """The first that a problem violates gives the reason for refusing it."""

    def get_unsupported_reason(self, features: ProblemFeature) -> str | None:
        """Why the job does not apply to a problem with these `features`, or None if it does."""
        return next((restriction.reason for restriction in self.restrictions if restriction.features in features), None)

    def check(self, features: ProblemFeature, error_class: type[Exception] = NotApplicableError) -> None:
        if reason := self.get_unsupported_reason(features):
            raise error_class(f"{self.job!r} does not apply: {reason}.")


NEEDS_NOISE_FAMILY = Restriction(
    ProblemFeature.UNKNOWN_NOISE,
    "it needs a likelihood, and noise='any' names none. Name a family, such as 'student-t'",
)
NEEDS_EQUAL_WEIGHTS = Restriction(
    ProblemFeature.SAMPLING_WEIGHTS, "it treats the rows as a simple random sample, and cannot use sampling weights"
)
NEEDS_OBSERVED_VALUES = Restriction(
    ProblemFeature.IMPUTED_VALUES, "it would treat imputed values as observed, and ignore their uncertainty"
)
NEEDS_SIMPLE_SAMPLE = (NEEDS_EQUAL_WEIGHTS, NEEDS_OBSERVED_VALUES)
NEEDS_LIKELIHOOD = (
    NEEDS_NOISE_FAMILY,
    Restriction(
        ProblemFeature.COUPLED_INTEGRALS,
        "each row's likelihood is a multiple integral over unknown true values, which has no closed form, and "
        "Laplace's approximation of it is biased at any sample size. Use posterior",
    ),
    *NEEDS_SIMPLE_SAMPLE,
    Restriction(
        ProblemFeature.LATENT_VARIABLES | ProblemFeature.NOT_GAUSSIAN,
        "it can integrate hidden causes out only if all mechanisms are linear and all noise is normal",
    ),
    Restriction(
        ProblemFeature.LATENT_VARIABLES | ProblemFeature.EQUAL_VARIANCES,
        "hidden causes add to the variances of what they act on, so it needs variances='unequal'",
    ),
)
NEEDS_NO_LATENT_NODES = Restriction(
    ProblemFeature.LATENT_VARIABLES,
    "it assumes that no common cause is hidden, and the graph has latent nodes or bidirected edges",
)
NEEDS_NO_UNDIRECTED_EDGES = Restriction(
    ProblemFeature.UNDIRECTED_EDGES, "it cannot be restricted to the DAGs that a graph with undirected edges represents"
)
NEEDS_DIRECTED_GRAPH = Restriction(
    ProblemFeature.UNDIRECTED_EDGES, "it needs every edge of a declared graph to be directed"
)
NEEDS_NO_ARBITRARY_CONFOUNDING = Restriction(
    ProblemFeature.ANY_CONFOUNDING, "it assumes that no common cause is hidden, and the model allows any"
)
NEEDS_NO_CONFOUNDING = (
    NEEDS_NO_ARBITRARY_CONFOUNDING,
    Restriction(
        ProblemFeature.BOUNDED_CONFOUNDING, "it assumes that no common cause is hidden, and the model only bounds them"
    ),
)
NEEDS_INDEPENDENT_OBSERVATIONS = Restriction(
    ProblemFeature.DEPENDENT_OBSERVATIONS, "it needs independent rows, and cannot allow for a cluster or a time"
)
NEEDS_LINEAR_GAUSSIAN_MODEL = Restriction(ProblemFeature.NOT_GAUSSIAN, "it needs linear mechanisms and normal noise")
NEEDS_GRAPH_FOR_EQUAL_VARIANCES = Restriction(
    ProblemFeature.NOT_GAUSSIAN | ProblemFeature.EQUAL_VARIANCES | ProblemFeature.UNKNOWN_ORDER,
    "equal variances with non-Gaussian noise need a known graph",
)
NEEDS_NO_PARTIAL_VARIANCES = Restriction(
    ProblemFeature.PARTIAL_VARIANCES, "it has no form for partial variances, which belong to the method 'dual'"
)
