from refine_core.config.job import Checkpoint
from tests.promises import surface


def test_nothing_has_left_the_public_surface():
    assert surface.lost() == []


def test_nothing_has_joined_it_by_accident():
    assert sorted(surface.surface() - surface.promised()) == [], surface.__doc__


def test_a_key_that_leaves_is_noticed(monkeypatch):
    rest = {name: field for name, field in Checkpoint.model_fields.items() if name != "keep"}
    monkeypatch.setattr(Checkpoint, "__pydantic_fields__", rest)
    assert "job sft: checkpoint.keep (optional)" in surface.lost()
