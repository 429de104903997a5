"""Separator-independent processing: chunking, batching, melody extraction and progress."""

from sepmelody.pipeline.chunking import SeparatedChunk
from sepmelody.pipeline.pipeline import Pipeline

__all__ = ["Pipeline", "SeparatedChunk"]
