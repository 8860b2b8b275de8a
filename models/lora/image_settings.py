"""Tells whether an adapter was trained on images of other sizes than its base model's."""

import json
from typing import Any

from eyrie.models.errors import CheckpointError, first_line
from eyrie.models.loading.checkpoint import Checkpoint
from eyrie.models.loading.configs import load_config

_IMAGE_PROCESSOR_FILE, _PROCESSOR_FILE = "preprocessor_config.json", "processor_config.json"
# A trainer turns it off when its data loader resizes the images, which no request's are.
_IGNORED = {"do_resize"}


def find_own_image_settings(adapter: Checkpoint, base: Checkpoint) -> dict[str, Any]:
    """Where its image processor differs from the base's, in the form of `--mm-processor-kwargs`.

    Both are loaded, since releases of transformers write the same settings under different names.
    """
    if not (_has_image_processor(adapter) and _has_image_processor(base)):
        return {}
    from transformers import AutoImageProcessor

    try:
        original = AutoImageProcessor.from_pretrained(
            base.folder, config=load_config(base), trust_remote_code=False
        )
        tuned = type(original).from_pretrained(adapter.folder)
        usual, own = (json.loads(each.to_json_string()) for each in (original, tuned))
    except Exception as error:  # transformers validates with errors of many kinds
        raise CheckpointError(
            f"cannot compare its image processor with that of {base.name}: {first_line(error)}"
        ) from None
    names = (original.valid_kwargs.__annotations__.keys() & usual.keys() & own.keys()) - _IGNORED
    return {name: own[name] for name in sorted(names) if own[name] != usual[name]}


def _has_image_processor(checkpoint: Checkpoint) -> bool:
    return checkpoint.has(_IMAGE_PROCESSOR_FILE) or (
        checkpoint.has(_PROCESSOR_FILE)
        and "image_processor" in checkpoint.read_json(_PROCESSOR_FILE)
    )
