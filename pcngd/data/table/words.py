"""Free text as scikit-learn's TF-IDF features."""

from collections import Counter
from typing import Any

import numpy as np
import pandas as pd

from pcngd.data.table.cells import fold
from pcngd.data.table.columns import Parts, repeated
from pcngd.data.table.identifiers import IDEOGRAPHS
from pcngd.errors import notice

MOST_WORDS = 5000
_WORD = rf"[{IDEOGRAPHS}]|[^\W{IDEOGRAPHS}]{{2,}}"


def _vectorizer(**options: Any) -> Any:
    from sklearn.feature_extraction.text import TfidfVectorizer  # only now: it is slow to import

    return TfidfVectorizer(preprocessor=fold, token_pattern=_WORD, **options)


def fit(name: str, training: Parts) -> dict[str, Any]:
    """From counts of rows, which clients can add up."""
    words_of = _vectorizer().build_analyzer()
    counts = repeated(training, lambda rows: Counter(word for cell in rows[name] for word in set(words_of(cell))))
    words = sorted(list(counts)[:MOST_WORDS])
    if not words:
        return {}
    notice(
        f"the column {name!r} is read as free text: it becomes the TF-IDF weights of {len(words):,} words, whose order "
        "is lost. To fine-tune a language model instead, use pcngd's PerClassTrainer (docs/trainers.md)."
    )
    rows_with_word = np.array([counts[word] for word in words])
    idf = 1 + np.log((1 + sum(training(len))) / (1 + rows_with_word))
    return {"words": words, "idf": idf.tolist()}


def weights(entry: dict[str, Any], cells: pd.Series) -> Any:
    """A sparse matrix, with a row of length 1 for each cell that has a known word."""
    vectorizer = _vectorizer(vocabulary=entry["words"])
    vectorizer.idf_ = np.array(entry["idf"])
    return vectorizer.transform(cells)
