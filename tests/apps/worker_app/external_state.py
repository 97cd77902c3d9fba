"""State outside the database: files that all processes share, and that survive rollbacks and crashes."""

import json
import os
import time
from pathlib import Path

from django.conf import settings


def _get_path(name):
    return Path(settings.EXTERNAL_STATE_DIRECTORY, name)


def append_record(topic, **fields):
    with _get_path(f"{topic}.jsonl").open("ab", buffering=0) as file:
        file.write(json.dumps({**fields, "pid": os.getpid()}).encode() + b"\n")


def read_records(topic):
    path = _get_path(f"{topic}.jsonl")
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [json.loads(line) for line in lines]


def set_flag(name):
    _get_path(f"{name}.flag").touch()


def is_flag_set(name):
    return _get_path(f"{name}.flag").exists()


def wait_for_flag(name):
    while not is_flag_set(name):
        time.sleep(0.01)
