from hypothesis import given
from hypothesis import strategies as st

from refine_core.methods.refine.debias import debias, target_counts


def test_the_methods_values():
    counts = target_counts([3] * 20 + [7] * 30 + [9] * 50, kept=70, alpha=0.9)
    assert counts == [1, 1, 1, 13, 1, 1, 1, 20, 1, 29, 1]
    assert target_counts(range(11), kept=6, alpha=0.9) == [1] * 6 + [0] * 5


@given(st.lists(st.integers(0, 10), min_size=1), st.lists(st.integers(0, 10)), st.floats(0, 1))
def test_every_trace_gets_a_score_and_keeps_its_rank(kept, wrong, alpha):
    new = debias(kept, kept + wrong, alpha)
    ranked = [score for _, score in sorted(zip(kept, new, strict=True), key=lambda pair: pair[0])]
    assert ranked == sorted(new)
    assert set(new) <= set(range(11))
