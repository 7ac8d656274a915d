import numpy as np
import pyarrow.compute as pc
import pytest

from factorflow.data import vocabulary


def test_find_indices_compares_the_text_of_ids_whose_hashes_collide(monkeypatch):
    monkeypatch.setattr(
        vocabulary, "hash_ids", lambda text: pc.utf8_length(text).to_numpy().astype(np.uint64) << 32
    )
    ids = vocabulary.Vocabulary.from_values(["a", "b", "cc", "dd"])
    assert ids.find_indices(np.array(["dd", "x", "b", "a", "long", "cc"])).tolist() == [3, -1, 1, 0, -1, 2]


@pytest.mark.parametrize(("known_count", "query_count"), [(0, 5), (5, 0), (3, 400), (400, 3), (400, 400)])
def test_find_indices_of_another_vocabulary_matches_a_dictionary(known_count, query_count):
    rng = np.random.default_rng(0)
    known, query = (
        vocabulary.Vocabulary.from_values(rng.integers(600, size=count))
        for count in (known_count, query_count)
    )
    expected = {id_: index for index, id_ in enumerate(known.text.to_pylist())}
    assert known.find_indices(query).tolist() == [expected.get(id_, -1) for id_ in query.text.to_pylist()]
