"""Reference models from scikit-learn, trained on all clients' samples pooled, and not tuned."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor, nn

ReferenceName = Literal["tree", "boosting", "forest", "knn"]
_LEAST_PROBABILITY = 1e-12


class Reference(nn.Module):
    """Fits when it is made, and then gives logits as a network does. It sees the same encoded samples, flattened."""

    def __init__(self, name: ReferenceName, classes: Sequence[str], x: Tensor, y: Tensor, seed: int) -> None:
        from sklearn import ensemble, neighbors, tree

        super().__init__()
        self.classes = tuple(classes)
        self.estimator = {
            "tree": tree.DecisionTreeClassifier(max_depth=5, random_state=seed),
            # The L2 penalty bounds the leaves' Newton steps for a class of a few samples.
            "boosting": ensemble.HistGradientBoostingClassifier(
                early_stopping=False, l2_regularization=1.0, random_state=seed
            ),
            "forest": ensemble.RandomForestClassifier(random_state=seed),
            "knn": neighbors.KNeighborsClassifier(min(5, len(y))),
        }[name].fit(x.flatten(1).numpy(), y.numpy())

    def forward(self, x: Tensor) -> Tensor:
        probabilities = torch.zeros(len(x), len(self.classes), dtype=torch.float64)
        known = torch.from_numpy(self.estimator.classes_)
        found = torch.from_numpy(self.estimator.predict_proba(x.flatten(1).numpy())).double()
        probabilities[:, known] = found[:, : len(known)]
        return probabilities.clamp(min=_LEAST_PROBABILITY).log()
