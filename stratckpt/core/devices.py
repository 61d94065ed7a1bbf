"""The device counts that MindSpore's graph compiler accepts."""

CLUSTER_SIZES = "1, 2, 4 or a multiple of 8"


def is_cluster_size(devices: int) -> bool:
    return devices in (1, 2, 4) or devices % 8 == 0
