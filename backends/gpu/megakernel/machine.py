"""What the megakernel's scheduler knows of a GPU. Times are in cycles."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SyncScope:
    """A set of thread blocks that are resident at once, and can meet at a barrier."""

    name: str
    """The name is block, cluster or grid."""
    blocks: int
    barrier: int
    """One barrier takes this many cycles."""


BLOCK = SyncScope("block", blocks=1, barrier=0)


@dataclass(frozen=True)
class GpuModel:
    """The sizes, latencies and bandwidths of a GPU."""

    processors: int
    """The number of SMs, or compute units."""
    most_buffers: int
    """A kernel can take at most this many buffers as arguments."""
    launch: int
    """Launching a stage as a kernel of its own costs this much."""
    branch_cost: int
    """A branch or a loop iteration between separate kernels costs this much."""
    threads: int = 256
    """A block has this many threads."""
    warp: int = 32
    shuffles: bool = False
    """Whether the lanes of a warp can read each other's registers."""
    shared_bytes: int = 0
    """A block has this much shared memory for buffers, beside the scratch memory of its tiles."""
    scopes: tuple[SyncScope, ...] = ()
    """These are the scopes wider than a block, from the narrowest."""
    lanes: int = 128
    """One SM does this many operations a cycle."""
    matrix_lanes: int = 0
    """One SM's tensor cores do this many 16-bit multiply-accumulates a cycle. 0 means that it has none."""
    shared_latency: int = 30
    global_latency: int = 300
    shared_bandwidth: int = 128
    global_bandwidth: int = 48
    """These two bandwidths are in bytes a cycle, for one SM."""
    total_bandwidth: int = 2000
    """All SMs together move this many bytes a cycle to or from global memory."""
    cache_bytes: int = 0
    """The size of the L2 cache, if it takes prefetch requests."""
    host_can_reach: bool = False
    """Whether the host can reach a running kernel through pinned memory. Otherwise the kernel pauses for it."""
    watchdog: bool = False
    """Whether the driver kills a kernel that runs for seconds, as on a GPU that drives a display."""
