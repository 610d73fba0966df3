"""Where the shipped task files and maps are."""

from pathlib import Path


def shipped_folder() -> Path:
    """Inside the wheel, or in an editable install the checkout's `envs`."""
    package = Path(__file__).parents[1]
    return package / "_tasks" if (package / "_tasks").is_dir() else package.parent / "envs"
