"""How `refine data convert` scales, how soon input past a limit is refused, and `refine --help`.

python -m eval.benchmarks.reading [FORM...]
"""

import csv
import gzip
import io
import json
import os
import resource
import subprocess
import sys
import time
import zipfile
from collections.abc import Callable, Iterator
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory, TemporaryFile
from typing import NamedTuple

from refine_core.config import limits

SIZES = (100_000, 1_000_000)
FORMS = ("jsonl", "json", "csv", "jsonl.gz", "parquet", "xlsx")
CAP = 10**9
_JOB = "name: a\nmethod: sft\nmodel: tiny:causal\ndata: {train: a.csv}\n"


class Measured(NamedTuple):
    seconds: float
    megabytes: float
    code: int
    said: str


def measure(*arguments: object, cap: int = resource.RLIM_INFINITY) -> Measured:
    """`cap` bounds the address space, which is stricter than a bound on resident memory."""
    command = [str(Path(sys.executable).with_name("refine")), *map(str, arguments)]
    with TemporaryFile("w+") as said:
        started = time.perf_counter()
        process = subprocess.Popen(
            command,
            stdout=subprocess.DEVNULL,
            stderr=said,
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (cap, cap)),
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = (
            time.perf_counter() - started,
            os.waitstatus_to_exitcode(status),
        )
        said.seek(0)
        return Measured(seconds, usage.ru_maxrss * 1024 / 1e6, process.returncode, said.read())


def write_rows(path: Path, count: int) -> None:
    """Each row is different, and about as long as one of GSM8K."""
    rows = (
        {
            "question": f"Zoë has {n} pens. " + "She buys some more, and gives a few away. " * 5,
            "answer": f"She has {n} + 1 = {n + 1}. " * 8 + f"\n#### {n + 1}",
        }
        for n in range(count)
    )
    if path.suffix == ".parquet":
        import pyarrow as pa
        import pyarrow.parquet as pq

        pq.write_table(pa.Table.from_pylist([*rows]), path)
    elif path.suffix == ".xlsx":
        import openpyxl

        sheet = (book := openpyxl.Workbook(write_only=True)).create_sheet()
        sheet.append(["question", "answer"])
        for row in rows:
            sheet.append([*row.values()])
        book.save(path)
    else:
        with gzip.open(path, "wt", 1) if path.suffix == ".gz" else path.open("w") as file:
            if path.suffix == ".csv":
                (writer := csv.DictWriter(file, ["question", "answer"])).writeheader()
                writer.writerows(rows)
            elif path.suffix == ".json":
                json.dump([*rows], file)
            else:
                file.writelines(json.dumps(row) + "\n" for row in rows)


def _endless(opening: bytes) -> bytes:
    """Unpacks to 4 GB."""
    return gzip.compress(opening) + gzip.compress(b"a" * 10**7) * 400


def _workbook() -> bytes:
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings.xml", b"<si><t>a</t></si>" * 4_000_000)
    return content.getvalue()


def _parquet(value: object) -> bytes:
    import pyarrow as pa
    import pyarrow.parquet as pq

    table = pa.Table.from_pylist([{"question": value, "gold": "1"}])
    pq.write_table(table, content := io.BytesIO(), store_schema=False)
    return content.getvalue()


def _aliases(first: str, form: str) -> bytes:
    lines = (f"k{n}: &k{n} {form.format(', '.join([f'*k{n - 1}'] * 9))}\n" for n in range(1, 12))
    return f"{_JOB}k0: &k0 {first}\n{''.join(lines)}".encode()


_LONG, _DEEP = limits.ROW_CHARACTERS + 1, limits.NESTING + 1
PAST_A_LIMIT: dict[str, Callable[[], bytes]] = {
    "long row.jsonl": lambda: json.dumps({"question": "a" * _LONG, "gold": 1}).encode(),
    "long row of objects.jsonl": lambda: b'{"question": [' + b"{}," * _LONG,
    "long row.csv": lambda: b"question,gold\n" + b"a" * _LONG + b",1\n",
    "long row.parquet": lambda: _parquet("a" * _LONG),
    "unclosed quote.csv": lambda: b'question,gold\n"' + b"a,1\n" * _LONG,
    "endless row.jsonl.gz": lambda: _endless(b'{"question": "'),
    "endless row.csv.gz": lambda: _endless(b"question,gold\n"),
    "swelling.xlsx": _workbook,
    "deep.jsonl": lambda: b'{"a": ' * _DEEP + b"1" + b"}" * _DEEP,
    "very deep.json": lambda: b"[" * 10**6,
    "deep.yaml": lambda: _JOB.encode() + b"sft: " + b"[" * 10**6,
    "deep by aliases.yaml": lambda: "".join(
        [_JOB, "k0: &k0 1\n", *(f"k{n + 1}: &k{n + 1} [*k{n}]\n" for n in range(_DEEP))]
    ).encode(),
    "aliases.yaml": lambda: _aliases("a", "[{}]"),
    "merged aliases.yaml": lambda: _aliases("{a: 1}", "{{<<: [{}]}}"),
    "aliases of a long text.yaml": lambda: _aliases("a" * 10**6, "[{}]"),
    "alias of itself.yaml": lambda: _JOB.encode() + b"sft: &a [*a]",
    "many values.yaml": lambda: _JOB.encode() + b"sft: [" + b"1, " * limits.YAML_VALUES + b"]",
    "endless.yaml": lambda: _endless(b"name: "),
}


def command_for(path: Path) -> list[object]:
    return ["check", path] if path.suffix == ".yaml" else ["data", "convert", path, "--as=problems"]


def _write_past_limit(path: Path) -> None:
    path.write_bytes(PAST_A_LIMIT[path.name]())


def _apart(write: Callable[..., None], *arguments: object) -> None:
    """A child's peak memory counts its parent's at the fork, so this process stays small."""
    (process := get_context("fork").Process(target=write, args=arguments)).start()
    process.join()


def lines(folder: Path) -> Iterator[str]:
    yield f"--help: {median(measure('--help').seconds for _ in range(9)):.2f} s"
    for name in PAST_A_LIMIT:
        _apart(_write_past_limit, path := folder / name)
        found = measure(*command_for(path), cap=CAP)
        yield f"{name}: exit code {found.code}, {found.seconds:.1f} s, {found.megabytes:.0f} MB"
    for form in sys.argv[1:] or FORMS:
        runs = []
        for size in SIZES:
            _apart(write_rows, path := folder / f"rows.{form}", size)
            runs.append(found := measure(*command_for(path)))
            if found.code:
                sys.exit(found.said)
        path.unlink()
        shown = " and ".join(f"{run.seconds:.1f} s, {run.megabytes:.0f} MB" for run in runs)
        yield f"{form}: {shown}; ratio of times {runs[1].seconds / runs[0].seconds:.1f}"


if __name__ == "__main__":
    with TemporaryDirectory() as name:
        for line in lines(Path(name)):
            print(line, flush=True)
