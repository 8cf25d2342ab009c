"""Importing this adds "attnrewrite" to accelerate's fixed list of `torch.compile` backends, which Trainer uses too."""

from accelerate.utils import DynamoBackend

from ..compat.enums import add_member

add_member(DynamoBackend, "ATTNREWRITE")
