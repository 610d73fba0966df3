import functools
import gzip
import json
from pathlib import Path


@functools.cache
def episodes(name):
    """The recorded episodes of an environment, as described in traces/README.md."""
    with gzip.open(Path(__file__).parent / "traces" / f"{name}.jsonl.gz", "rt") as lines:
        return [json.loads(line) for line in lines]


def by_config(name):
    """(config, episodes) pairs, so that each configuration compiles once."""
    groups = {}
    for episode in episodes(name):
        groups.setdefault(json.dumps(episode["config"], sort_keys=True), []).append(episode)
    return [(json.loads(config), group) for config, group in groups.items()]
