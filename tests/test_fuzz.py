"""The fuzzer's targets, on seeded changes to sound inputs. Any other error than ours fails."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from refine_core.data.columns.names import KNOWN
from tests import fuzz
from tests.data.test_kinds import LAYOUTS

SCRAPS = st.binary(max_size=3) | st.sampled_from(
    [bytes([x]) * n for x in b'"{}[](),:;\\\n\t09-*&<# ' for n in (1, 500)]
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(["role", "content", "text", "rank", "stem", "label"]), inner, max_size=3
        )
    ),
    max_leaves=6,
)


@pytest.mark.parametrize("target", fuzz.SEEDS, ids=lambda target: target.__name__)
@given(data=st.data())
def test_a_parser_takes_a_damaged_input(target, data):
    text = data.draw(st.sampled_from(fuzz.SEEDS[target]))
    for _ in range(data.draw(st.integers(1, 4))):
        at = data.draw(st.integers(0, len(text)))
        text = text[:at] + data.draw(SCRAPS) + text[at + data.draw(st.integers(0, 6)) :]
    assert target(text) is None


@settings(max_examples=300)
@given(
    st.sampled_from([rows[0] for rows, *_ in LAYOUTS.values()]),
    st.dictionaries(st.sampled_from(sorted(KNOWN)), VALUES, max_size=3),
)
def test_a_layout_takes_any_value_in_any_known_column(row, more):
    assert fuzz.tables(json.dumps(row | more).encode()) is None
