"""What the scheduler of a single kernel knows of a device. Times are in cycles."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SyncScope:
    """Blocks that run at once, and can wait for each other."""

    name: str
    """block, cluster or grid."""
    blocks: int
    barrier: int


BLOCK = SyncScope("block", 1, 0)


@dataclass(frozen=True)
class GpuModel:
    processors: int
    most_buffers: int
    """That a kernel can take as arguments."""
    launch: int
    """What it costs to run a stage as a kernel of its own."""
    steering: int
    """And to take a branch or go round a loop between such kernels."""
    threads: int = 256
    """Of a block."""
    warp: int = 32
    shuffles: bool = False
    """Whether the lanes of a warp can read each other's registers."""
    shared_bytes: int = 0
    """That a block has for buffers, beside the scratch memory of its tiles."""
    scopes: tuple[SyncScope, ...] = ()
    """Those wider than a block, from the narrowest."""
    lanes: int = 128
    """Operations a cycle, on one processor."""
    matrix_lanes: int = 0
    """Multiply-accumulates of 16-bit floats a cycle, if it has units for them."""
    near_latency: int = 30
    far_latency: int = 300
    near_rate: int = 128
    far_rate: int = 48
    """Bytes a cycle between one processor and memory. Near memory is the shared memory of its block."""
    total_rate: int = 2000
    """And between all of them and memory."""
    cache_bytes: int = 0
    """Of a cache that can be told what to fetch."""
    attended: bool = False
    """Whether the host can reach a kernel as it runs. Otherwise the kernel pauses for it."""
    watchdog: bool = False
    """Whether the driver kills a kernel that runs for seconds, as on a GPU that drives a display."""
