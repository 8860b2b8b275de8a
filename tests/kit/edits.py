"""Changes to a checkpoint's files, as a user or another release would make them."""

import json


def edit_json(path, section=None, **changes):
    content = json.loads(path.read_text())
    (content[section] if section else content).update(changes)
    path.write_text(json.dumps(content))
