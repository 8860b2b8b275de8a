"""The fields that make a chat's prompt, which /tokenize has too."""

from typing import Annotated, Literal, Self

from pydantic import Discriminator, Field, Tag, model_validator

from eyrie.cluster.errors import RequestError
from eyrie.cluster.setting_groups import MediaIoKwargs
from eyrie.deploy.api.protocol.conversion import to_messages, to_tools
from eyrie.deploy.api.protocol.image_parts import ProcessorKwargs
from eyrie.deploy.api.protocol.messages import Messages, Tools
from eyrie.deploy.api.protocol.parsing import Body
from eyrie.deploy.chat.conversation import Conversation
from eyrie.deploy.json_values import JsonObject

_Effort = Annotated[
    Annotated[Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"], Tag("<level>")]
    | Annotated[float, Field(ge=0, le=1, strict=True), Tag("<number>")],
    Discriminator(lambda effort: "<level>" if isinstance(effort, str) else "<number>"),
]


class ChatPromptBody(Body):
    tools: Tools = Field([])
    chat_template_kwargs: JsonObject = Field({})
    reasoning_effort: _Effort | None = None
    mm_processor_kwargs: ProcessorKwargs = ProcessorKwargs()
    media_io_kwargs: MediaIoKwargs = MediaIoKwargs()
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False

    @model_validator(mode="after")
    def _check_it_has_one_ending(self) -> Self:
        if self.continue_final_message and self.add_generation_prompt:
            raise RequestError(
                "continue_final_message and add_generation_prompt cannot both be true",
                param="continue_final_message",
            )
        return self

    def _conversation(self, messages: Messages) -> Conversation:
        is_continued = self.continue_final_message
        sampling = self.media_io_kwargs.video.model_dump(exclude_none=True)
        return Conversation(
            to_messages(messages),
            to_tools(self.tools),
            self.chat_template_kwargs,
            reasoning_effort=self.reasoning_effort,
            image_settings=self.mm_processor_kwargs.model_dump(exclude_none=True),
            video_sampling=self.mm_processor_kwargs.videos_kwargs.model_copy(update=sampling),
            add_generation_prompt=self.add_generation_prompt is not False and not is_continued,
            continue_final_message=is_continued,
        )
