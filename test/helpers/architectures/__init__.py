"""Tiny float16 models of Hugging Face architectures, with inputs."""

from helpers.architectures.calls import inputs
from helpers.architectures.catalogue import FAMILY
from helpers.architectures.models import build

__all__ = ["FAMILY", "build", "inputs"]
