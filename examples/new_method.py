"""A method of your own, in effect, compare and a study."""

from scipy import stats

import pplci


class Unadjusted:
    """Regress the outcome on the cause alone, as if nothing confounded them."""

    name, guarantee = "unadjusted", "none"

    def objection(self, question):
        return None if question.model.linear else "it needs a linear model"

    def solve(self, question):
        def one_set(data, cause, outcome):
            rows = data.to_frame()
            line = stats.linregress(rows[cause], rows[outcome])
            interval = stats.t.interval(1 - question.alpha, len(rows) - 2, line.slope, line.stderr)
            return [interval], False

        return pplci.Answer.collect(question, one_set)


data = pplci.simulate(pplci.Model.load("M3.1"), 500)
print(pplci.effect(data, "X2", "X3", method=Unadjusted()).text)
print(pplci.compare(data, "X2", "X3", extra_methods=[Unadjusted()]))

study = {"model": "M3.1", "pairs": [["X2", "X3"]], "replications": 200}
print(pplci.run_study(study, extra_methods=[Unadjusted()])[["method", "coverage", "width"]])
