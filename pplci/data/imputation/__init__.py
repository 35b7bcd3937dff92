"""Multiple imputation by chained equations, for values that are missing at random given all columns."""

from pplci.data.imputation.imputations import Imputations, impute_columns

__all__ = ["Imputations", "impute_columns"]
