"""OpenCL, through PyOpenCL, with schedules for CPUs and for GPUs."""
