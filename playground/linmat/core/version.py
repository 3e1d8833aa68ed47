"""The release's number. pyproject.toml has it too."""

VERSION = "0.1.0"
