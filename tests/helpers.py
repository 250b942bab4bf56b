"""Small inputs for tests, built without the readers."""

import numpy as np
from scipy.sparse import csr_array

from rankbench import FactorRanker, Interactions, Ranker
from rankbench.data.events import Events
from rankbench.data.holdout import Holdout


def create_interactions(table):
    """Interactions from a dense users x items table of counts."""
    counts = csr_array(np.asarray(table, dtype=np.float32))
    users, items = (np.array([f"{n:05}" for n in range(size)], object) for size in counts.shape)
    return Interactions(counts.sign(), users, items, counts.data)


def create_sequences(sequences, item_count):
    """Interactions from a list of item indices for each user, in order of time."""
    sizes = len(sequences), item_count
    ids = (np.array([f"{n:05}" for n in range(size)], object) for size in sizes)
    users = np.arange(len(sequences), dtype=np.int32).repeat([len(row) for row in sequences])
    items, times = np.concatenate(sequences).astype(np.int32), np.arange(len(users), dtype=float)
    return Interactions.from_events(Events(*ids, users, items, times=times).sort_by_pair())


def create_holdout(train, relevant):
    known = create_interactions(train)
    return Holdout(known, create_interactions(relevant), known.matrix)


class FixedFactors(FactorRanker):
    """Has the factors that it is given."""

    def __init__(self, users, items):
        super().__init__()
        self.user_factors, self.item_factors = users, items

    def fit(self, train, context):
        pass


class FixedScores(Ranker):
    """Returns the scores that it is given."""

    family = "baseline"

    def __init__(self, table):
        super().__init__()
        self._table = np.asarray(table)

    def fit(self, train, context):
        pass

    def score(self, users):
        return self._table[users]


class FeatureSumRanker(FactorRanker):
    """An item's factors are its features, and a user's are the sum over their items."""

    family = "baseline"

    def fit(self, train, context):
        self.item_factors = self.compute_item_factors(train.item_features.matrix)
        self.user_factors = self.compute_user_factors(train)

    def compute_item_factors(self, features):
        return features.toarray()

    def compute_user_factors(self, histories):
        return histories.matrix @ self.item_factors
