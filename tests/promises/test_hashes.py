"""Hashes that 0.1.0 recorded for files in other encodings, and with columns that it dropped."""

import json

import pytest

from refine_core.config.job import Source
from refine_core.data.layouts.problems import read_conversation
from refine_core.data.sources import digest, load_training

WESTERN = "id,question,answer\r\n1,Zoë’s café sells 3 × 4 buns at £2. Cost?,24\r\n2,½ of 8?,4\r\n"
POLISH = "question;answer\nIle jabłek zostało, jeśli Paweł zjadł pięć jabłek?;2\n"
RUSSIAN = "question\tanswer\nСколько яблок осталось у Маши?\t2\n"
TURNS = [{"role": "user", "content": "2+2?"}, {"role": "assistant", "content": "5", "weight": 0}]
DROPPED = {"messages": TURNS, "system_prompt": "Be brief.", "labels": "4", "label": False}
FILES = {
    **{name: WESTERN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-be", "cp1252")},
    "cp1250": POLISH.encode("cp1250"),
    "cp1251": RUSSIAN.encode("cp1251"),
    "dropped": json.dumps(DROPPED).encode(),
}
RECORDED = {
    "cp1250": "c18c1adae83168fa",
    "cp1251": "e2506897f14a1dee",
    "dropped": "2fbd4531a27bdc43",
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_hashes_as_it_did(tmp_path, name):
    (path := tmp_path / "a.txt").write_bytes(FILES[name])
    source = Source(path=str(path), ignore_columns=["system_prompt", "labels", "label", "weight"])
    found = digest(load_training(source, read_conversation, 0))
    assert found.startswith(RECORDED.get(name, "4bde00cc338fd64c"))
