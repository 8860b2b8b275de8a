"""Applies a request's `mm_processor_kwargs`, which can make an image cost less but never more."""

from typing import Any

from eyrie.cluster.errors import RequestError
from eyrie.deploy.chat.conversation import ImageSource
from eyrie.models.multimodal import ImageSettings, MultimodalModel


def settings_for(model: MultimodalModel, wanted: ImageSettings) -> ImageSettings:
    settings = model.default_settings
    areas = {name: wanted[name] for name in ("min_pixels", "max_pixels") if name in wanted}
    try:
        for name, value in wanted.items():
            if name == "size":
                settings[name] = _smaller_size(value, model.size_in(settings))
            elif name not in areas:
                own = settings.get(name, getattr(model.processor.image_processor, name, None))
                settings[name] = _at_most(name, value, own)
        return model.limit_pixels(settings, **areas) if areas else settings
    except ValueError as error:
        raise RequestError(f"mm_processor_kwargs: {error}", param="mm_processor_kwargs") from None


def with_part_options(
    model: MultimodalModel, settings: ImageSettings, source: ImageSource
) -> ImageSettings:
    """Applies one part's pixel limits and detail. A `ValueError` refuses them."""
    if source.pixel_limits:
        settings = model.limit_pixels(settings, **source.pixel_limits)
    return model.low_detail_settings(settings) if source.is_low_detail else settings


def _smaller_size(wanted: dict[str, int], own: dict[str, int]) -> dict[str, int]:
    """A size that has no `longest_edge` is that of a tile or a patch, which the encoder fixes."""
    limit = own.get("longest_edge")
    for name, edge in wanted.items():
        limit = _at_most(f"size.{name}", edge, limit if name in own else None)
    size = own | wanted
    if "longest_edge" in size and "shortest_edge" in size:
        size["shortest_edge"] = min(size["shortest_edge"], size["longest_edge"])
    return size


def _at_most(name: str, value: int, limit: Any) -> int:
    if limit is None:
        raise ValueError(f"this model's processor has no {name}")
    if value > limit:
        raise ValueError(f"{name} is {value}, and --mm-processor-kwargs allows at most {limit}")
    return value
