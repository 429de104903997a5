"""``python -m sepmelody``."""

from sepmelody.cli import launch

launch()
