#!/usr/bin/env python3
"""Prints a folder of Parquet files as JSON rows of strings, by pyarrow: the tests' independent reader.

python read_parquet.py FOLDER COLUMN...
"""

import datetime
import json
import os
import sys

import pyarrow.parquet


def as_text(value: object) -> str:
    if isinstance(value, datetime.datetime):
        return str(int(value.timestamp()))
    if isinstance(value, bool):
        return str(int(value))
    return "NULL" if value is None else str(value)


def main() -> None:
    folder, columns = sys.argv[1], sys.argv[2:]
    is_empty = not os.path.isdir(folder) or not os.listdir(folder)
    rows = [] if is_empty else pyarrow.parquet.read_table(folder, columns=columns).to_pylist()
    json.dump([[as_text(row[column]) for column in columns] for row in rows], sys.stdout)


if __name__ == "__main__":
    main()
