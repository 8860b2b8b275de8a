"""A conversation in terms that belong to no API. Each protocol converts its messages to these."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from eyrie.cluster.engine_messages import PromptImage
from eyrie.cluster.setting_groups import VideoSampling
from eyrie.deploy.json_values import JsonObject

MediaKind = Literal["image", "file", "video"]


@dataclass(frozen=True)
class ImageSource:
    url: str = field(repr=False)  # an http(s) URL or a data URL
    param: str  # where the API request has the image, as in messages.0.content.1
    is_low_detail: bool = False
    pixel_limits: dict[str, int] = field(default_factory=dict)  # min_pixels and max_pixels
    kind: MediaKind = "image"  # what the part calls it; the bytes decide what it is
    may_be_text: bool = False


@dataclass(frozen=True)
class ImageFile:
    """An image whose file has been fetched, or decoded from its data URL."""

    source: ImageSource  # without its URL, to free the memory
    number: int  # among the request's images, from 1
    data: bytes = field(repr=False)
    file_hash: bytes
    num_pages: int


@dataclass(frozen=True)
class VideoFile:
    source: ImageSource  # without its URL
    number: int  # among the request's videos, from 1
    data: bytes = field(repr=False)
    file_hash: bytes
    is_frame_list: bool  # if so, `data` is a msgpack list of image files


@dataclass(frozen=True)
class VideoFrames:
    """Decoded frames, for which the chat template writes one image's marker."""

    token_ids: Sequence[int]  # they replace the marker
    images: Sequence[PromptImage]  # with their positions among those tokens

    @property
    def num_tokens(self) -> int:
        return len(self.token_ids)


@dataclass(frozen=True)
class Thought:
    """An example of reasoning in a system prompt, which Mistral's reasoning models expect."""

    text: str


ContentPart = str | ImageSource | ImageFile | VideoFile | VideoFrames | Thought


@dataclass(frozen=True)
class PastToolCall:
    id: str
    name: str
    arguments: str | JsonObject


@dataclass(frozen=True)
class Message:
    role: str  # system, developer, user, assistant or tool
    parts: Sequence[ContentPart] = ()
    tool_calls: Sequence[PastToolCall] = ()
    tool_call_id: str | None = None
    name: str | None = None
    reasoning: str | None = None


@dataclass(frozen=True)
class ToolDefinition:
    name: str
    description: str | None = None
    parameters: JsonObject | None = None
    is_strict: bool = False


@dataclass
class Conversation:
    messages: list[Message]
    tools: Sequence[ToolDefinition] = ()
    template_kwargs: JsonObject = field(default_factory=dict)
    tool_choice: Literal["none", "auto", "required"] = "auto"
    named_tool: str | None = None  # if set, exactly one call to this tool is required
    parallel_tool_calls: bool = True
    reasoning_effort: str | float | None = None
    image_settings: JsonObject = field(default_factory=dict)  # for the image processor
    video_sampling: VideoSampling = field(default_factory=VideoSampling)
    add_generation_prompt: bool = True
    continue_final_message: bool = False  # the prompt stops at the end of that message's text
