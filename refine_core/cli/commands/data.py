"""`refine data`, with `inspect` and `convert`."""

import json
import shutil
import sys
import tempfile
from collections.abc import Iterator
from typing import Annotated

import typer

from refine_core.cli import sources
from refine_core.cli.commands import transfer
from refine_core.cli.rows import print_rows
from refine_core.data import inspection
from refine_core.data.kinds import KINDS
from refine_core.data.locations import rows_at
from refine_core.data.parsing import Parser
from refine_core.errors import InputError, suggest
from refine_core.storage.files import encode, json_line

data = typer.Typer(no_args_is_help=True, rich_markup_mode=None, add_completion=False)

File = Annotated[
    str,
    typer.Argument(
        metavar="FILE",
        help="A file, a folder, s3://..., hf://..., builtin:NAME or reasoning-gym:TASK.",
    ),
]
_AS = typer.Option(
    "--as", metavar="KIND", help=f"One of: {', '.join(KINDS)}.", autocompletion=lambda: [*KINDS]
)
_SHOWN_CHARACTERS = 200


@data.command()
def inspect(
    file: File,
    kind: Annotated[str | None, _AS] = None,
    columns: sources.Columns = None,
    ignored: sources.Ignored = None,
    encoding: sources.Encoding = None,
    decimal: sources.DecimalMark = None,
    sheet: sources.Sheet = None,
) -> None:
    """Say what a file holds: its layout, counts, lengths, duplicates, bad rows and a sample."""
    source = sources.source_from(file, columns, ignored, encoding, decimal, sheet)
    found = inspection.inspect(source, kind and _known(kind))
    print_rows([*_summary(found)])
    print()
    header = ["Characters", "least", "median", "95%", "most"]
    ordered = {name: sorted(lengths) for name, lengths in found.lengths.items()}
    shares = (0, 0.5, 0.95, 1)
    print_rows(
        [header]
        + [
            [name, *(f"{own[round(share * (len(own) - 1))]:,}" for share in shares)]
            for name, own in ordered.items()
        ]
    )
    if faults := found.parser.faults:
        title = (
            "Bad rows" if len(faults) == found.parser.bad else f"The first {len(faults)} bad rows"
        )
        print(f"\n{title}:", *faults, sep="\n  ")
    print("\nThe first records:")
    for values in found.sample:
        print(" ", json.dumps(_shortened(values), ensure_ascii=False))


@data.command()
def convert(
    file: File,
    kind: Annotated[str, _AS],
    columns: sources.Columns = None,
    ignored: sources.Ignored = None,
    encoding: sources.Encoding = None,
    decimal: sources.DecimalMark = None,
    sheet: sources.Sheet = None,
    skip_bad_rows: sources.SkipBadRows = False,
) -> None:
    """Print a file's records as JSON lines, or nothing if a row is bad."""
    source = sources.source_from(file, columns, ignored, encoding, decimal, sheet, skip_bad_rows)
    own, parser = KINDS[_known(kind)], Parser(source)
    with tempfile.TemporaryFile() as held:
        for _, record in parser.read(rows_at(source, None, 0, None), layout := own.layout()):
            held.write(encode(json_line(own.write(record))))
        getattr(layout, "warn", list)()
        parser.conclude()
        held.seek(0)
        shutil.copyfileobj(held, sys.stdout.buffer)


for command in (transfer.push, transfer.pull):
    data.command()(command)


def _known(kind: str) -> str:
    if kind not in KINDS:
        raise InputError(f"--as {kind}: there is no such kind. {suggest(kind, KINDS)}")
    return kind


def _summary(found: inspection.Inspection) -> Iterator[list[str]]:
    parser, (kind, *others) = found.parser, found.kinds
    forms = dict.fromkeys(", ".join(origin.form) for origin in found.origins)
    files = f" ({len(found.origins)} files)" if len(found.origins) > 1 else ""
    yield ["Format", "; ".join(forms) + files]
    yield ["Layout", found.layout]
    yield ["Kind", f"{kind} (for {KINDS[kind].used_by})"]
    for other in others:
        yield ["Also", f"{other} (for {KINDS[other].used_by})"]
    used = (name if name == own else f"{name} from {own!r}" for name, own in found.used.items())
    yield ["Fields", ", ".join(used)]
    if unused := [name for name in found.columns if name not in found.used.values()]:
        yield ["Other columns", ", ".join(map(repr, unused))]
    yield ["Rows", f"{parser.rows:,}, of which {parser.bad:,} are bad"]
    yield ["Records", f"{parser.records:,}"]
    for how, count in found.repeats.items():
        yield ["Duplicates", f"{count:,} records {how}, first {found.first_repeat[how]}"]
    if not found.repeats:
        yield ["Duplicates", "none"]


def _shortened(value: object) -> object:
    if isinstance(value, dict):
        return {name: _shortened(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [*map(_shortened, value)]
    is_long = isinstance(value, str) and len(value) > _SHOWN_CHARACTERS
    return f"{str(value)[:_SHOWN_CHARACTERS]}..." if is_long else value
