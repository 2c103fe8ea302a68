"""Parquet files."""

from collections.abc import Iterator
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from refine_core.config import limits
from refine_core.data.formats.rows import Origin
from refine_core.errors import InputError

_BATCH_BYTES = 2**23


def parquet_values(stream: IO[bytes], origin: Origin) -> Iterator[dict[str, Any]]:
    origin.form.append("Parquet")
    try:
        file, done = pq.ParquetFile(stream, buffer_size=2**20, pre_buffer=False), 0
        if max((_depth(column.type) for column in file.schema_arrow), default=0) >= limits.NESTING:
            raise InputError(f"{origin.name}: {limits.TOO_DEEP}")
        for number in range(file.num_row_groups):
            group = file.metadata.row_group(number)
            mean = 1 + group.total_byte_size // max(1, group.num_rows)
            if mean > 4 * limits.ROW_CHARACTERS:  # Known before anything is unpacked.
                raise InputError(f"{origin.name}, from row {done + 1}: {limits.TOO_LONG}")
            size = min(256, 1 + _BATCH_BYTES // mean)
            for batch in file.iter_batches(size, [number], use_threads=False):
                may_be_long = batch.nbytes > limits.ROW_CHARACTERS
                for values in with_doubles(batch).to_pylist():
                    done += 1
                    if may_be_long and _characters(values) > limits.ROW_CHARACTERS:
                        raise InputError(f"{origin.name}, row {done}: {limits.TOO_LONG}")
                    yield values
    except InputError:
        raise
    except (pa.ArrowException, OSError, ValueError, OverflowError, KeyError) as error:
        raise InputError(f"{origin.name} is damaged Parquet ({error}). Export it again.") from None


def with_doubles(batch: Any) -> Any:
    """By way of its shortest text, or a single-precision 0.1 would become 0.10000000149."""
    for number, own in enumerate(batch.schema):
        if pa.types.is_float32(own.type):
            column = batch.column(number).cast(pa.string()).cast(pa.float64())
            batch = batch.set_column(number, own.name, column)
    return batch


def _depth(kind: Any) -> int:
    depth, level = 0, [kind]
    while level := [each.field(n).type for each in level for n in range(each.num_fields)]:
        depth += 1
    return depth


def _characters(value: Any) -> int:
    if isinstance(value, dict | list | tuple):
        return sum(map(_characters, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str | bytes) else 1
