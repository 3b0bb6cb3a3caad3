"""`tilery schema`."""

from __future__ import annotations


def schema_command() -> None:
    """Print the JSON Schema of specs, for editors and validators."""
    from tilery.specfile.schema import schema_text

    print(schema_text(), end="")
