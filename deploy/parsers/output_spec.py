"""What one completion may consist of. Its grammar and its parser are both made from this."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from eyrie.deploy.parsers.tool_formats.base import ArgumentReader, ToolFormat
from eyrie.deploy.parsers.tool_formats.block_format import BlockFormat
from eyrie.deploy.structured.json_schema.shapes import Shape
from eyrie.deploy.structured.text_grammar import TextGrammar


@dataclass(frozen=True)
class ReasoningTags:
    start: str
    end: str
    label: str = ""  # a word after the start tag, which is not reasoning


@dataclass(frozen=True)
class ReasoningSpec:
    tags: ReasoningTags
    has_begun: bool  # the prompt ends with the start tag
    is_separate: bool  # reasoning is reported separately from the content


@dataclass(frozen=True)
class ToolCallSpec:
    format: ToolFormat
    parameters: Mapping[str, Shape]  # by the name of each tool that may be called
    is_required: bool = False
    is_parallel: bool = False
    readers: Mapping[str, ArgumentReader] = field(default_factory=dict)  # by each tool's name

    @cached_property
    def names(self) -> dict[str, str]:
        """The tools' names, by how the model spells them."""
        return {self.format.spell_name(name): name for name in self.parameters}


@dataclass(frozen=True)
class BlockSpec:
    format: BlockFormat
    has_begun: bool  # the prompt ends with the start of a block


@dataclass(frozen=True)
class OutputSpec:
    reasoning: ReasoningSpec | None = None
    calls: ToolCallSpec | None = None
    content: Shape | TextGrammar | None = None  # a shape if the content must be JSON
    # With tool_choice "none": tools that the prompt lists but that may not be called.
    banned_calls: ToolCallSpec | None = None
    # Set if the completion is in blocks. Otherwise it is reasoning, then content, then calls.
    blocks: BlockSpec | None = None

    @property
    def allows_free_text(self) -> bool:
        return self.content is None and not (self.calls and self.calls.is_required)

    @property
    def words(self) -> list[str]:
        """Every marker that the parser looks for, unless the completion is in blocks."""
        tags = [self.reasoning.tags.start, self.reasoning.tags.end] if self.reasoning else []
        return tags + (self.calls.format.words if self.calls else [])
