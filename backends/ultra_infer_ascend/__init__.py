"""Huawei's Ascend NPUs, through pyACL; and a stub of that runtime, for machines without one."""

from ultra_infer_ascend.adapter import AscendBackend

__all__ = ["AscendBackend"]
