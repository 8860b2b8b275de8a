"""The base of the pydantic models that requests are parsed into."""

from pydantic import BaseModel, model_validator


class RequestModel(BaseModel):
    """A field that is `null` gets its default."""

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, fields: object) -> object:
        if isinstance(fields, dict):
            return {name: value for name, value in fields.items() if value is not None}
        return fields
